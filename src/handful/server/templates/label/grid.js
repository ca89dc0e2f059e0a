// The grid of image cards. Their order and predictions stay fixed while the user labels a batch.
const VIEWS = ["batch", "predictions", "annotations"];
const BATCH_SIZE = 12;
const PAGE_SIZE = 30;
// A new or changed prediction cannot be confirmed until the user has had time to see it.
const REACTION_TIME_MS = 700;
// The group filter's value is an annotation as JSON; null selects all images.
const ALL_GROUPS = "null";

const grid = {
  view: "batch",
  isSpotCheck: false,
  cards: [],
  nodes: [],
  currentIndex: 0,
  selectedIndices: new Set(),
  remainingCount: 0,
  isLoading: false,
  // True once the user has annotated a displayed card. Until then, predictions follow the model.
  isFrozen: false,
  // Incremented by every request for other cards, so that a stale response can be discarded.
  requestId: 0,

  getKeys() {
    return this.cards.map(({ key }) => key);
  },

  // Returns undefined while the cards are loading.
  getCurrentCard() {
    return this.isLoading ? undefined : this.cards[this.currentIndex];
  },

  createSnapshot() {
    const { view, isSpotCheck, currentIndex, remainingCount, isFrozen } = this;
    const cards = this.cards.map((card) => ({ ...card }));
    return { view, isSpotCheck, currentIndex, remainingCount, isFrozen, cards, group: getElement("group").value };
  },

  restoreSnapshot({ cards, currentIndex, group, ...properties }) {
    this.requestId++;
    Object.assign(this, properties);
    renderFilters(group);
    this.setCards(cards, currentIndex);
  },

  openView(view) {
    this.view = view;
    getElement("search").value = "";
    renderFilters(ALL_GROUPS);
    this.setCards([]);
    this.loadCards();
  },

  async loadCards() {
    const requestId = ++this.requestId;
    const initialFocus = document.activeElement;
    this.isLoading = true;
    this.render();
    await api.queueDrained;
    let response;
    while (requestId === this.requestId) {
      response = await (this.view === "batch" ? api.tryRequest("get_next_batch", { count: BATCH_SIZE }) : this.fetchPage([]));
      if (response?.cards) break;
      await sleep(response ? 200 : 1500);
    }
    if (!store.state) await store.refreshState();
    if (requestId !== this.requestId) return;
    Object.assign(this, { isSpotCheck: Boolean(response.isSpotCheck), remainingCount: response.remainingCount ?? 0, isFrozen: false });
    // Sorting a batch by predicted class makes a wrong prediction stand out.
    const getSortKey = (card) => (card.unknown ? store.classes.length : store.getClassIndex(card.suggested_labels[0]));
    const focus = document.activeElement;
    this.setCards(this.view === "batch" ? response.cards.sort((a, b) => getSortKey(a) - getSortKey(b)) : response.cards);
    // An Enter key press that is meant for a button must not confirm a newly displayed prediction.
    if (focus !== initialFocus && focus.matches("button")) focus.focus();
    document.querySelector("main").scrollTo(0, 0);
  },

  fetchPage(excludedKeys) {
    const query = {
      group: JSON.parse(getElement("group").value),
      search: getElement("search").value,
      order: getElement("order").value,
      excluded_keys: excludedKeys,
    };
    return api.tryRequest("list_cards", { annotated: this.view === "annotations", query, count: PAGE_SIZE });
  },

  async loadNextPage() {
    const requestId = ++this.requestId;
    const response = await this.fetchPage(this.getKeys());
    if (!response || requestId !== this.requestId) return;
    this.remainingCount = response.remainingCount;
    this.setCards([...this.cards, ...response.cards], this.cards.length);
  },

  setCards(cards, currentIndex = 0) {
    this.nodes = cards.map((card, index) => (card.key === this.cards[index]?.key ? this.nodes[index] : createCardNode(card, index)));
    Object.assign(this, { cards, isLoading: false });
    getElement("grid").replaceChildren(...this.nodes);
    this.selectCard(currentIndex);
    classInput.renderImage();
  },

  updatePredictions(predictions) {
    if (this.isSpotCheck || this.view === "annotations") return;
    this.cards.forEach((card, index) => {
      const prediction = predictions[card.key];
      const previous = this.getPredictedAnnotation(card);
      if (!prediction || (this.isFrozen && previous)) return;
      Object.assign(card, prediction);
      const current = this.getPredictedAnnotation(card);
      if (!current || (previous && isSameAnnotation(previous, current))) return;
      const node = this.nodes[index];
      node.dataset.predictionChange = previous ? "replaced" : "added";
      clearTimeout(node.reactionTimer);
      node.reactionTimer = setTimeout(() => {
        delete node.dataset.predictionChange;
        this.render();
      }, REACTION_TIME_MS);
    });
  },

  isAwaitingPredictions() {
    const followsModel = this.view === "batch" && !this.isSpotCheck && !this.isFrozen;
    return followsModel && store.state?.hasPredictions && this.cards.some(({ provisional }) => provisional);
  },

  // Reloads the batch if one of its unlabelled cards has been removed from the spot check.
  syncSpotCheck(remainingKeys) {
    const isRemoved = (card) => isUnlabelled(card) && !remainingKeys.includes(card.key);
    if (!this.isLoading && this.cards.some(isRemoved)) this.loadCards();
  },

  selectCard(index, extendsSelection = false) {
    this.currentIndex = Math.max(0, Math.min(index, this.cards.length - 1));
    if (!extendsSelection) this.selectedIndices.clear();
    this.selectedIndices.add(this.currentIndex);
    this.render();
    if (viewer.dialog.open) this.openViewer();
    this.focusCurrentCard();
  },

  focusCurrentCard() {
    const node = this.nodes[this.currentIndex];
    if (!document.activeElement.matches("select, #search")) node?.focus({ preventScroll: true });
    node?.scrollIntoView({ block: "nearest" });
  },

  countColumns() {
    return getComputedStyle(getElement("grid")).gridTemplateColumns.split(" ").length;
  },

  setAnnotation(key, annotation) {
    const card = this.cards.find((candidate) => candidate.key === key);
    if (card) card.annotation = annotation;
  },

  renameSuggestedLabel(oldName, newName) {
    for (const card of this.cards) {
      card.suggested_labels = [...new Set(card.suggested_labels.map((label) => (label === oldName ? newName : label)))];
    }
  },

  // Returns the annotation that confirming `card` stores; null if it is labelled or has no prediction.
  // For an unknown or rejected image, this is never its closest class.
  getPredictedAnnotation(card) {
    if (!isUnlabelled(card) && card.annotation.kind !== "skipped") return null;
    if (card.unknown) return NEGATIVE;
    const [label] = card.suggested_labels;
    return store.getClassIndex(label) < 0 ? null : createClassAnnotation(label);
  },

  // Returns false for REACTION_TIME_MS after the prediction of `card` has changed.
  hasStablePrediction(card) {
    return !this.nodes[this.cards.indexOf(card)].dataset.predictionChange;
  },

  // Cards that were never in the viewport are excluded: the model must not train on unreviewed predictions.
  listConfirmableCards() {
    return this.cards.filter((card, index) =>
      isUnlabelled(card) && this.getPredictedAnnotation(card) && this.nodes[index].dataset.wasVisible && this.hasStablePrediction(card));
  },

  isBatchComplete() {
    return this.view === "batch" && !this.cards.some(isUnlabelled);
  },

  listSelectedCards() {
    return [...this.selectedIndices].map((index) => this.cards[index]).filter(Boolean);
  },

  // Annotates `cards` and selects the next one. `getAnnotation(card)` returns null to leave it unchanged.
  annotateCards(getAnnotation, cards = this.listSelectedCards()) {
    if (this.isLoading || !cards.length) return;
    const pairs = cards.map((card) => [card, getAnnotation(card)]).filter(([, annotation]) => annotation);
    if (!store.annotateCards(pairs)) return;
    this.isFrozen ||= pairs.length > 0;
    const nextIndex = 1 + Math.max(...cards.map((card) => this.cards.indexOf(card)));
    const searchOrder = this.cards.map((_, offset) => (nextIndex + offset) % this.cards.length);
    const unlabelledIndex = this.view === "batch" ? searchOrder.find((index) => isUnlabelled(this.cards[index])) : undefined;
    this.selectCard(unlabelledIndex ?? nextIndex);
    if (pairs.length && this.isBatchComplete()) this.loadNextBatch();
  },

  async loadNextBatch() {
    const { requestId } = this;
    this.isLoading = true;
    await api.queueDrained;
    if (requestId !== this.requestId) return;
    this.isLoading = false;
    if (this.isBatchComplete()) this.loadCards();
  },

  confirmSelection() {
    const cards = this.listSelectedCards();
    if (!cards.every((card) => this.hasStablePrediction(card))) return;
    cards.filter(hasLabelIssue).forEach((card) => this.confirmLabel(card));
    this.annotateCards((card) => this.getPredictedAnnotation(card));
  },

  // Dismisses the label issue of `card`.
  async confirmLabel(card) {
    if (await api.tryRequest("confirm_label", { key: card.key }) === undefined) return;
    card.has_label_issue = false;
    store.refreshState();
  },

  confirmAllPredictions() {
    this.annotateCards((card) => this.getPredictedAnnotation(card), this.listConfirmableCards());
  },

  render() {
    this.cards.forEach((card, index) => renderCard(this.nodes[index], card, index));
    getElement("grid").classList.toggle("batch", this.view === "batch");
    getElement("grid").ariaBusy = this.isLoading;
    document.body.classList.toggle("annotations-view", this.view === "annotations");
    for (const view of VIEWS) getElement(`view-${view}`).ariaCurrent = view === this.view;
    const confirmableCount = this.listConfirmableCards().length;
    getElement("confirm").hidden = !confirmableCount;
    getElement("confirm").firstChild.textContent = `Confirm ${confirmableCount === 1 ? "the prediction" : `all ${confirmableCount}`}`;
    const needsNextBatch = this.cards.length > 0 && this.isBatchComplete() && !this.isLoading && !api.pendingRequests.length;
    getElement("load-more").hidden = !this.remainingCount && !needsNextBatch;
    getElement("load-more").textContent = needsNextBatch ? "Next images" : `Show more (${formatInteger(this.remainingCount)} left)`;
    getElement("heat-legend").hidden = getGoodClass() === null || this.isSpotCheck || this.view === "annotations" || !store.state.hasHeatMaps;
    setText(getElement("label-negative").lastChild, getNegativeName());
    const [headline, detail] = getPromptText();
    getElement("prompt").replaceChildren(createElement("b", {}, headline), ` ${detail}`);
  },

  async openViewer() {
    const card = this.cards[this.currentIndex];
    if (!card) return viewer.dialog.close();
    const predicted = this.getPredictedAnnotation(card);
    const createAnnotationButton = (annotation, shortcut) => createButton(
      { onclick: () => this.annotateCards(() => annotation, [card]) },
      shortcut && createElement("kbd", {}, shortcut), formatAnnotation(annotation));
    const buttons = [
      ...store.classes.map(({ name }, index) => createAnnotationButton(createClassAnnotation(name), getShortcut(index))),
      createButton({ onclick: () => classInput.open() }, "New class"),
      createAnnotationButton(NEGATIVE),
    ];
    const thumbnail = createCardThumbnail(card, "large");
    updateHeatOverlay(thumbnail, card);
    const neighbourList = viewer.showImage({
      thumbnail,
      heading: formatAnnotation(card.annotation) || (predicted ? `${formatPrediction(predicted)}?` : "Unlabelled"),
      path: card.path,
      details: [createElement("div", { className: "row" }, ...buttons), card.heat_version && createHeatMapToggle()],
      navigate: (offset) => this.selectCard(this.currentIndex + offset),
    });
    const neighbours = this.isSpotCheck ? [] : await api.tryRequest("find_neighbours", { key: card.key }) ?? [];
    viewer.showNeighbours(neighbourList, neighbours.map((neighbour) =>
      ({ thumbnail: createCardThumbnail(neighbour), label: formatAnnotation(neighbour.annotation), path: neighbour.path })));
  },
};

// Returns the bold and the plain text of the instruction above the grid.
function getPromptText() {
  const { view, cards, isLoading } = grid;
  if (!cards.length && isLoading) return [view === "batch" ? "Encoding the first images…" : "", ""];
  if (!cards.length && getElement("search").value) return ["No file name matches.", ""];
  if (view === "annotations") return cards.length ? ["Your labels.", "Select an image to change its label."] : ["No labels here.", "Add some under Label."];
  if (view === "predictions") return cards.length ? ["Predictions,", "the least confident first."] : ["No predictions here.", ""];
  if (!cards.length) return ["No unlabelled images are left.", "Skipped images are under Your labels. Press Finish to save the results."];
  if (grid.isSpotCheck) return [`Spot check: ${store.state?.spotCheckKeys.length ?? ""} left.`, "Label this random sample. Its predictions are hidden."];
  if (!store.classes.length) return ["Label the outlined image.", "Type a class name, or press New class."];
  if (cards.some((card) => card.suggested_labels.length)) return ["Correct the wrong predictions,", "then confirm the rest."];
  return ["Label each image.", "Choose a class from the list, or type a new name."];
}

// Updates the drop-down list that filters the predictions or annotations by class.
function updateGroupOptions() {
  const { countsByKind = {}, unknownCount = 0 } = store.state ?? {};
  const showsAnnotations = grid.view === "annotations";
  const groups = store.classes.map(({ name, exampleCount, predictedCount }) =>
    [createClassAnnotation(name), formatClassName(name), showsAnnotations ? exampleCount : predictedCount]);
  if (showsAnnotations) groups.push([NEGATIVE, getNegativeName(), countsByKind.negative], [SKIPPED, "Skipped", countsByKind.skipped]);
  else groups.push([NEGATIVE, formatPrediction(NEGATIVE), unknownCount]);
  const options = [
    [ALL_GROUPS, "All classes"],
    ...groups.map(([annotation, name, count = 0]) => [JSON.stringify(annotation), `${name} (${formatInteger(count)})`]),
  ];
  // Existing options are reused if possible, since replacing them would close an open list.
  const select = getElement("group");
  if (String(options.map(([value]) => value)) !== String([...select.options].map(({ value }) => value))) {
    const selectedValue = select.value;
    select.replaceChildren(...options.map(([value]) => new Option("", value, false, value === selectedValue)));
  }
  options.forEach(([, text], index) => setText(select.options[index], text));
}

function renderFilters(group) {
  updateGroupOptions();
  Object.assign(getElement("group"), { hidden: grid.view === "batch", value: group });
  getElement("group").value ||= ALL_GROUPS;
  getElement("search").hidden = grid.view === "batch";
  getElement("order").hidden = grid.view !== "annotations";
}

for (const view of VIEWS) getElement(`view-${view}`).onclick = () => grid.openView(view);
getElement("group").onchange = getElement("order").onchange = getElement("search").oninput = () => grid.loadCards();
getElement("search").onkeydown = ({ key }) => {
  if (key === "Enter") grid.nodes[grid.currentIndex]?.focus();
};
getElement("load-more").onclick = () => (grid.view === "batch" ? grid.loadCards() : grid.loadNextPage());
getElement("confirm").onclick = () => grid.confirmAllPredictions();
getElement("label-negative").onclick = () => grid.annotateCards(() => NEGATIVE);
getElement("skip").onclick = () => grid.annotateCards(() => SKIPPED);
getElement("undo").onclick = () => store.undoLastStep();

// The second click of a double-click would label the next image, which the user has not reviewed.
const DOUBLE_CLICK_MS = 500;
let lastAcceptedClickTime = -Infinity;
addEventListener("click", (event) => {
  const isRepeat = event.detail > 1 && event.timeStamp - lastAcceptedClickTime < DOUBLE_CLICK_MS;
  if (!isRepeat) lastAcceptedClickTime = event.timeStamp;
  else if (!event.target.closest("#undo, #viewer-previous, #viewer-next, input, label")) event.stopPropagation();
}, { capture: true });
