// Rendering of an image or an example: as a card, and in the viewer.
const { classes, unknownCount, goodClass, negativeLabel: NEGATIVE, images, examples } = JSON.parse(getElement("data").textContent);
const hasGoodClass = goodClass !== null;
// In a table of examples, the label NEGATIVE marks a negative example.
const NEGATIVE_NAME = hasGoodClass ? "Defective" : "None of these";
const createCaptionLine = (className, text) => text && createElement("span", { className }, text);
const itemsByCard = new WeakMap();

// The label that confirming an item stores. For an unknown image that is never its closest class.
const getOutcome = (item) => (item.unknown ? NEGATIVE : classes[item.classIndex].name);
const formatLabel = (label) => (label === NEGATIVE ? NEGATIVE_NAME : label);
const isFlagged = (item) => item.unknown || item.verdict === "reject";

function formatHeading(item) {
  const outcome = getOutcome(item);
  if (item.isExample) return formatLabel(outcome);
  if (item.unknown) return hasGoodClass ? "Reject" : "Unknown";
  if (!hasGoodClass) return item.confidence === null ? outcome : `${formatPercentage(item.confidence)} ${outcome}`;
  const heading = item.verdict === "pass" ? "Pass" : `Reject: ${outcome}`;
  return item.confidence === null ? heading : `${heading} (${formatPercentage(item.confidence)})`;
}

function formatNote(item) {
  const correction = corrections.get(item.path);
  if (correction) return correction.label === getOutcome(item) ? "Confirmed" : `Corrected to ${formatLabel(correction.label)}`;
  if (item.isExample) return item.predictedLabel === undefined ? "Example" : `Predicted: ${item.predictedLabel}`;
  if (item.unknown && hasGoodClass) return classes.length > 1 ? "A defect of no named class" : "Anomaly score above the threshold";
  if (item.unknown) return `None of the classes; closest to ${classes[item.classIndex].name}`;
  const alternatives = item.alternativeIndices.map((classIndex) => (classIndex === goodClass ? "pass" : classes[classIndex].name)).join(", ");
  return alternatives && `or ${alternatives}${item.omittedAlternativeCount ? ` and ${item.omittedAlternativeCount} more` : ""}`;
}

function createItemThumbnail({ thumbnail: jpeg, heatMap, path }) {
  const thumbnail = createThumbnail(jpeg && `data:image/jpeg;base64,${jpeg}`, path);
  if (heatMap) thumbnail.append(createElement("img", { className: "heat", src: `data:image/png;base64,${heatMap}`, alt: "", draggable: false }));
  return thumbnail;
}

function createCard(item, siblings = [item]) {
  const nearest = item.isExample ? null : examples[item.neighbourIndices[0]];
  const node = createElement("div", { className: "card" },
    createButton({ className: "open", onclick: () => openViewer(siblings, siblings.indexOf(item)) },
      createElement("span", { className: "thumbnails" }, createItemThumbnail(item), nearest && createItemThumbnail(nearest)),
      createElement("span", { className: "caption" },
        createCaptionLine("label", formatHeading(item)),
        createElement("span", { className: "note" }),
        nearest && createCaptionLine("nearest", `Nearest example: ${formatHeading(nearest)}`),
        createElement("span", { className: "path", title: item.path }, getFileName(item.path)))));
  node.classList.toggle("unknown", item.unknown && !item.isExample);
  node.classList.toggle("reject", item.verdict === "reject");
  itemsByCard.set(node, item);
  renderNote(node);
  return node;
}

function renderNote(node) {
  const item = itemsByCard.get(node);
  node.querySelector(".note").textContent = formatNote(item);
  node.classList.toggle("corrected", corrections.has(item.path));
}

function openViewer(items, index) {
  const item = items[index];
  const navigate = (offset) => openViewer(items, Math.max(0, Math.min(index + offset, items.length - 1)));
  const neighbourList = viewer.showImage({
    thumbnail: createItemThumbnail(item),
    heading: formatHeading(item),
    path: item.path,
    details: [createElement("p", { id: "note" }, formatNote(item)), ...createCorrectionControls(item, () => navigate(0)), item.heatMap && createHeatMapToggle()],
    navigate: items.length > 1 && navigate,
  });
  const nearest = (item.neighbourIndices ?? []).map((exampleIndex) => examples[exampleIndex]);
  viewer.showNeighbours(neighbourList, nearest.map((example) => ({ thumbnail: createItemThumbnail(example), label: formatHeading(example), path: example.path })));
}

// Returns a list that renders `initialCount` cards, and more on request, to keep the DOM small.
function createPagedList(items, initialCount, createItemCard = createCard) {
  const cards = createElement("div", { className: "cards" });
  const moreButton = createButton({ className: "load-more" });
  const appendCards = (count) => {
    cards.append(...items.slice(cards.children.length, cards.children.length + count).map((item) => createItemCard(item, items)));
    const remainingCount = items.length - cards.children.length;
    Object.assign(moreButton, { textContent: `Show more (${formatInteger(remainingCount)} left)`, hidden: !remainingCount });
  };
  moreButton.onclick = () => {
    const renderedCount = cards.children.length;
    appendCards(Math.max(60, Math.min(renderedCount, 600)));
    cards.children[renderedCount].firstChild.focus();
  };
  appendCards(initialCount);
  return items.length ? createElement("div", {}, cards, moreButton) : createElement("p", { className: "hint" }, "None.");
}
