// DOM helpers and the image viewer, shared by the report and the labelling page.
// File and class names are untrusted, so they are only ever inserted as text nodes or attributes.
const getElement = (id) => document.getElementById(id);
const getFileName = (path) => path.split(/[\\/]/).pop();
const formatInteger = (number) => number.toLocaleString("en");
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatPercentage = (fraction) => `${Math.min(99, Math.round(100 * fraction))}%`;
// Consecutive hues differ by the golden angle.
const getClassColour = (classIndex) => `oklch(${[62, 74, 55][classIndex % 3]}% 0.16 ${(classIndex * 137.5 + 250) % 360})`;

// Falsy children are omitted.
function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

const createButton = (properties, ...children) => createElement("button", { type: "button", ...properties }, ...children);

// Sets `--colour` on `node`, and returns `node`. A negative `classIndex` gives grey.
function applyClassColour(node, classIndex) {
  node.style.setProperty("--colour", classIndex < 0 ? "var(--text-muted)" : getClassColour(classIndex));
  return node;
}

const createSwatch = (classIndex) => applyClassColour(createElement("span", { className: "swatch" }), classIndex);

// Returns a container with the uncropped image, or with an error message if it cannot be loaded.
function createThumbnail(src, path, getErrorMessage = async () => "File missing or changed") {
  const thumbnail = createElement("span", { className: "thumbnail" });
  const showError = async () => thumbnail.replaceChildren(createElement("span", {}, await getErrorMessage()));
  if (src) thumbnail.append(createElement("img", { src, alt: getFileName(path), draggable: false, onerror: showError }));
  else showError();
  return thumbnail;
}

// The viewer is modal, so it needs a duplicate of the page's checkbox.
function createHeatMapToggle() {
  const pageCheckbox = getElement("show-heat");
  const checkbox = createElement("input", { type: "checkbox", id: "viewer-heat", checked: pageCheckbox.checked });
  checkbox.onchange = () => { pageCheckbox.checked = checkbox.checked; };
  return createElement("label", {}, checkbox, " Heat map of anomalous regions");
}

// A modal dialog that shows one image at full size, beside its nearest examples.
const viewer = {
  dialog: document.body.appendChild(createElement("dialog", { id: "viewer", ariaLabel: "Image viewer", tabIndex: -1 })),

  // Returns the container for `showNeighbours`. `navigate(offset)` moves to an adjacent image.
  showImage({ thumbnail, heading, path, details = [], navigate }) {
    const { dialog } = this;
    const focusedId = dialog.contains(document.activeElement) && document.activeElement.id;
    const neighbourList = createElement("div", { className: "stack neighbours" });
    dialog.replaceChildren(thumbnail, createElement("div", { className: "stack" },
      createElement("div", { className: "row" },
        navigate && createButton({ id: "viewer-previous", ariaLabel: "Previous image", onclick: () => navigate(-1) }, "←"),
        navigate && createButton({ id: "viewer-next", ariaLabel: "Next image", onclick: () => navigate(1) }, "→"),
        createButton({ className: "close", onclick: () => dialog.close() }, "Close")),
      createElement("div", {}, createElement("h2", {}, heading), createElement("p", { className: "path" }, path)),
      createElement("div", { className: "stack details" }, ...details),
      neighbourList));
    if (!dialog.open) dialog.showModal();
    (getElement(focusedId) ?? dialog).focus();
    dialog.onkeydown = (event) => {
      const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (offset && navigate && !event.target.matches("input, select")) navigate(offset);
    };
    return neighbourList;
  },

  // If the viewer has moved to another image, `container` is detached and this has no effect.
  showNeighbours(container, neighbours) {
    container.replaceChildren(...neighbours.map(({ thumbnail, label, path }) => createElement("figure", { className: "neighbour" },
      thumbnail,
      createElement("figcaption", {}, createElement("p", {}, createElement("b", {}, label)), createElement("p", { className: "path" }, path)))));
    if (neighbours.length) container.prepend(createElement("h3", {}, "Nearest examples"));
  },
};

// A click on a dialog's backdrop closes it.
addEventListener("pointerdown", ({ target, clientX: x, clientY: y }) => {
  if (!(target instanceof HTMLDialogElement)) return;
  const { left, right, top, bottom } = target.getBoundingClientRect();
  if (x < left || x > right || y < top || y > bottom) target.close();
});
