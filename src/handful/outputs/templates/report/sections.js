// The card lists: the images to review, the label issues, and each class.
function renderReviewList() {
  const normalizeText = (text) => text.normalize().toLowerCase();
  const outcomeFilter = getElement("outcome-filter").value;
  const searchText = normalizeText(getElement("search").value.trim());
  const matches = images.filter((image) =>
    ["all", image.verdict ?? (image.unknown ? "unknown" : "known")].includes(outcomeFilter) && normalizeText(`${image.path}\n${getOutcome(image)}\n${image.verdict ?? ""}`).includes(searchText));
  getElement("review-cards").replaceChildren(createPagedList(matches, 12));
}

// Returns the images that have `example` among their nearest neighbours and were predicted as its class.
function findAffectedImages(example) {
  const exampleIndex = examples.indexOf(example);
  return images.filter((image) => getOutcome(image) === getOutcome(example) && image.neighbourIndices.includes(exampleIndex));
}

function createLabelIssueCard(example, siblings) {
  const node = createCard(example, siblings);
  const affectedImages = findAffectedImages(example);
  const onclick = () => {
    const heading = `Predicted as ${getOutcome(example)}, possibly because of ${getFileName(example.path)}`;
    getElement("affected-images").replaceChildren(createElement("h3", {}, heading), createPagedList(affectedImages, 12));
    getElement("affected-images").focus();
  };
  node.append(createButton({ className: "show-affected", disabled: !affectedImages.length, onclick }, affectedImages.length ? `Show ${formatCount(affectedImages.length, "affected prediction")}` : "No affected predictions"));
  return node;
}

// By label: the element that shows its image count, and the count that the model predicted.
const classCounters = new Map();

function createGroup(label, heading, count, members) {
  const counter = createElement("span", { className: "count" });
  const node = createElement("details", { open: count > 0 && classes.length <= 100 }, createElement("summary", {}, ...heading, " ", counter));
  const renderMembers = () => {
    if (node.open && node.children.length === 1) node.append(createPagedList(members, 4));
  };
  classCounters.set(label, { counter, count });
  node.ontoggle = renderMembers;
  renderMembers();
  return node;
}

function updateClassCounts() {
  const changes = new Map();
  for (const image of images.filter(({ path }) => corrections.has(path))) {
    for (const [label, change] of [[getOutcome(image), -1], [corrections.get(image.path).label, 1]]) changes.set(label, (changes.get(label) ?? 0) + change);
  }
  for (const [label, { counter, count }] of classCounters) {
    const change = changes.get(label);
    counter.textContent = change ? `${formatInteger(count + change)} with your corrections (${formatInteger(count)} predicted)` : formatInteger(count);
  }
}

function renderClassGroups() {
  const members = classes.map(() => []);
  const unknownImages = [];
  for (const image of images) (image.unknown ? unknownImages : members[image.classIndex]).push(image);
  const formatName = (name, classIndex) => (!hasGoodClass ? name : classIndex === goodClass ? `Pass: ${name}` : `Reject: ${name}`);
  getElement("class-list").append(...classes.map(({ name, count }, classIndex) =>
    createGroup(name, [createSwatch(classIndex), createElement("b", {}, formatName(name, classIndex))], count, members[classIndex])));
  const unknownHeading = !hasGoodClass ? "Unknown: none of these" : classes.length > 1 ? "Reject: no named class" : "Reject";
  if (unknownCount) getElement("class-list").append(createGroup(NEGATIVE, [createElement("i", {}, unknownHeading)], unknownCount, unknownImages));
  updateClassCounts();
}

// The filters are saved in the history state. The browser's form restoration runs late and fires no event.
const FILTER_IDS = ["outcome-filter", "search"];
const saveFilters = () => history.replaceState(Object.fromEntries(FILTER_IDS.map((id) => [id, getElement(id).value])), "");
for (const id of FILTER_IDS) {
  if (history.state) getElement(id).value = history.state[id];
  getElement(id).oninput = () => {
    renderReviewList();
    saveFilters();
  };
}
addEventListener("hashchange", saveFilters);
renderReviewList();
getElement("label-issue-cards")?.append(createPagedList(examples.filter(({ predictedLabel }) => predictedLabel !== undefined), 8, createLabelIssueCard));
renderClassGroups();
