// Rendering of one image's card: its annotation or its predictions, its badge and its heat map.
const hasLabelIssue = (card) => card.has_label_issue && card.annotation.kind === "class" && card.annotation.label !== card.suggested_labels[0];

function formatPrediction({ kind, label }) {
  if (kind === "negative") return getGoodClass() === null ? "Unknown" : "Reject";
  return label === getGoodClass() ? "Pass" : formatClassName(label);
}

// Returns the predicted annotation and its best alternative, if they exist.
function listSuggestions(card) {
  const predicted = grid.getPredictedAnnotation(card);
  if (!predicted) return [];
  const classAnnotations = card.suggested_labels.filter((name) => store.getClassIndex(name) >= 0).map(createClassAnnotation);
  const oppositeVerdict = card.verdict ? [card.verdict === "pass" ? NEGATIVE : createClassAnnotation(getGoodClass())] : [];
  const alternatives = card.verdict === "reject" ? oppositeVerdict : [...classAnnotations, ...oppositeVerdict];
  return [predicted, ...alternatives.filter((annotation) => !isSameAnnotation(annotation, predicted))].slice(0, 2);
}

function formatBadge(card) {
  if (hasLabelIssue(card)) return `Predicted: ${card.suggested_labels[0]}`;
  if (!grid.getPredictedAnnotation(card)) return "";
  if (card.verdict === "reject") return "Reject";
  return card.unknown ? "Unknown" : "";
}

function updateHeatOverlay(thumbnail, { key, heat_version: version }) {
  const image = thumbnail.querySelector("img:not(.heat)");
  if (!image || thumbnail.dataset.heatVersion === String(version)) return;
  thumbnail.dataset.heatVersion = version;
  const replaceOverlay = () => {
    thumbnail.querySelector(".heat")?.remove();
    const src = `heat/${key}/${image.naturalWidth}/${image.naturalHeight}?version=${version}`;
    if (version) thumbnail.append(createElement("img", { className: "heat", src, alt: "", draggable: false, onerror: ({ target }) => target.remove() }));
  };
  if (image.naturalWidth) replaceOverlay();
  else image.onload = replaceOverlay;
}

const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter(({ intersectionRatio }) => intersectionRatio > 0.7)) {
    target.dataset.wasVisible = "true";
    visibilityObserver.unobserve(target);
  }
  grid.render();
}, { threshold: 0.75 });

function createCardNode(card, index) {
  const zoomButton = createButton({ className: "zoom", tabIndex: -1, ariaLabel: "Enlarge", title: "Enlarge (Space)" }, "⤢");
  const node = createElement("div", { className: "card", role: "listitem", title: card.path },
    createCardThumbnail(card), zoomButton, createElement("span", { className: "badge" }), createElement("footer"));
  zoomButton.onclick = node.firstChild.ondblclick = () => {
    grid.selectCard(index);
    grid.openViewer();
  };
  node.dataset.key = card.key;
  node.onclick = ({ target, shiftKey, ctrlKey, metaKey }) => {
    if (target.closest("button")) return;
    if (shiftKey) {
      const lastIndex = Math.max(index, grid.currentIndex);
      for (let other = Math.min(index, grid.currentIndex); other <= lastIndex; other++) grid.selectedIndices.add(other);
    }
    grid.selectCard(index, shiftKey || ctrlKey || metaKey);
  };
  visibilityObserver.observe(node);
  return node;
}

function renderCard(node, card, index) {
  const suggestions = listSuggestions(card);
  const states = {
    current: index === grid.currentIndex,
    selected: grid.selectedIndices.has(index),
    annotated: !isUnlabelled(card) && grid.view !== "annotations",
    unsaved: api.hasPendingChange(card.key),
    provisional: Boolean(card.provisional),
  };
  for (const [className, isSet] of Object.entries(states)) node.classList.toggle(className, isSet);
  node.tabIndex = states.current ? 0 : -1;
  const annotationText = formatAnnotation(card.annotation);
  const predictionText = suggestions.length ? `predicted ${suggestions.map(formatPrediction).join(" or ")}` : "no label";
  node.ariaLabel = `${getFileName(card.path)}: ${annotationText || predictionText}`;
  updateHeatOverlay(node.firstChild, card);

  // The footer is rebuilt only if it changes: replacing a pressed button would lose the click.
  const badge = formatBadge(card);
  const confidence = card.confidence === null || card.unknown || grid.view === "batch" ? "" : formatPercentage(card.confidence);
  const classIndices = [card.annotation, ...suggestions].map(({ label }) => store.getClassIndex(label));
  const signature = JSON.stringify([annotationText, suggestions, badge, confidence, getGoodClass(), classIndices]);
  if (node.dataset.signature === signature) return;
  node.dataset.signature = signature;
  Object.assign(node.querySelector(".badge"), { textContent: badge, hidden: !badge });
  renderCardFooter(node.lastChild, index, suggestions, confidence);
}

function renderCardFooter(footer, index, suggestions, confidence) {
  // A restored snapshot replaces the card objects and reuses the nodes, so handlers look them up.
  const getCard = () => grid.cards[index];
  const { annotation, path } = getCard();
  const createName = (name) => createElement("span", { className: "name" }, name);
  const createSuggestionButton = (suggestion, rank) => {
    const classIndex = store.getClassIndex(suggestion.label);
    const shortcut = suggestion.kind === "negative" ? "−" : getShortcut(classIndex);
    const onclick = () => {
      if (grid.hasStablePrediction(getCard())) grid.annotateCards(() => suggestion, [getCard()]);
    };
    return applyClassColour(createButton({ tabIndex: -1, title: `Label as ${formatAnnotation(suggestion)}`, onclick },
      shortcut && createElement("kbd", {}, shortcut),
      createName(rank ? formatPrediction(suggestion) : `${formatPrediction(suggestion)}?`),
      !rank && confidence && createElement("small", {}, confidence)), classIndex);
  };
  if (!isUnlabelled(getCard())) {
    const label = createElement("span", { className: "annotation" }, createName(formatAnnotation(annotation)));
    footer.replaceChildren(applyClassColour(label, store.getClassIndex(annotation.label)));
  } else if (suggestions.length) {
    footer.replaceChildren(...suggestions.slice(0, grid.view === "batch" ? 2 : 1).map(createSuggestionButton));
  } else {
    footer.replaceChildren(createElement("span", { className: "hint" }, createName(getFileName(path))));
  }
  if (hasLabelIssue(getCard())) {
    footer.append(createButton({ className: "confirm-label", tabIndex: -1, title: "Confirm my label (Enter)", onclick: () => grid.confirmLabel(getCard()) }, "Keep"));
  }
}
