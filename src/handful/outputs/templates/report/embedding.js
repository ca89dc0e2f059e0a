// The scatter plot of the t-SNE embedding.
const PLOT_MARGIN = 16;
const HIT_RADIUS = 14;
// With more classes than this, colours are indistinguishable.
const MAX_LEGEND_CLASSES = 30;
const canvas = document.querySelector("canvas");

// Returns a function that maps an item to its canvas coordinates.
function createProjection() {
  const width = canvas.clientWidth - 2 * PLOT_MARGIN;
  const height = canvas.clientHeight - 2 * PLOT_MARGIN;
  return ({ embedding: [x, y] }) => [PLOT_MARGIN + x * width, PLOT_MARGIN + y * height];
}

function drawEmbedding() {
  const context = canvas.getContext("2d");
  const projectItem = createProjection();
  const radius = images.length > 3000 ? 1.6 : 3;
  Object.assign(canvas, { width: canvas.clientWidth * devicePixelRatio, height: canvas.clientHeight * devicePixelRatio });
  context.scale(devicePixelRatio, devicePixelRatio);
  context.strokeStyle = getComputedStyle(canvas).color;
  for (const image of images.toReversed()) {
    const [x, y] = projectItem(image);
    context.beginPath();
    if (isFlagged(image)) {
      for (const offset of [-radius, radius]) {
        context.moveTo(x - radius, y - offset);
        context.lineTo(x + radius, y + offset);
      }
      context.stroke();
    } else {
      context.fillStyle = getClassColour(image.classIndex);
      context.arc(x, y, radius, 0, 2 * Math.PI);
      context.fill();
    }
  }
  for (const example of examples) {
    const [x, y] = projectItem(example);
    context.fillStyle = example.unknown ? "grey" : getClassColour(example.classIndex);
    context.fillRect(x - 3, y - 3, 6, 6);
    context.strokeRect(x - 3, y - 3, 6, 6);
  }
}

function findItemAtPointer({ offsetX, offsetY }) {
  const projectItem = createProjection();
  let nearestItem;
  let minDistance = HIT_RADIUS;
  for (const item of [...examples, ...images]) {
    const [x, y] = projectItem(item);
    const distance = Math.hypot(x - offsetX, y - offsetY);
    if (distance < minDistance) [nearestItem, minDistance] = [item, distance];
  }
  return nearestItem;
}

canvas.onpointerleave = () => { getElement("tooltip").hidden = true; };
canvas.onpointermove = (event) => {
  const nearestItem = findItemAtPointer(event);
  const tooltip = getElement("tooltip");
  const { offsetX: x, offsetY: y } = event;
  tooltip.hidden = !nearestItem;
  if (!nearestItem) return;
  tooltip.replaceChildren(createCard(nearestItem));
  tooltip.style.left = `${x > canvas.clientWidth / 2 ? x - tooltip.offsetWidth - 12 : x + 12}px`;
  tooltip.style.top = `${y > canvas.clientHeight / 2 ? y - tooltip.offsetHeight - 12 : y + 12}px`;
};
canvas.onclick = (event) => {
  const nearestItem = findItemAtPointer(event);
  if (nearestItem) openViewer([nearestItem], 0);
};

if (classes.length <= MAX_LEGEND_CLASSES) getElement("legend").append(...classes.map(({ name }, classIndex) => createElement("span", {}, createSwatch(classIndex), name)));
drawEmbedding();
addEventListener("resize", drawEmbedding);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawEmbedding);
