// The labels that the user has corrected or confirmed, and their export as corrections.csv.
const corrections = new Map();
let hasUnsavedCorrections = false;

const MAX_SUGGESTED_CLASSES = 3;
const NEGATIVE_SPELLINGS = [NEGATIVE, "_unknown", "?", "none of these", NEGATIVE_NAME.toLowerCase()];
const getSpellingKey = (name) => name.normalize("NFKC").trim().replace(/\s+/g, " ").toLowerCase();

// The model's classes, and those that the user has created.
function listClassNames() {
  const correctedLabels = [...corrections.values()].map(({ label }) => label).filter((label) => label !== NEGATIVE);
  return [...new Set([...classes.map(({ name }) => name), ...correctedLabels])];
}

// Returns the existing label that `text` spells, or undefined.
function findLabel(text) {
  const names = listClassNames();
  const key = getSpellingKey(text);
  if (names.includes(text)) return text;
  return names.find((name) => getSpellingKey(name) === key) ?? (NEGATIVE_SPELLINGS.includes(key) ? NEGATIVE : undefined);
}

// Ranks the classes by the Jaccard similarity of their characters and character bigrams to `text`.
function findSimilarClasses(text) {
  const getGrams = (name) => new Set([...` ${getSpellingKey(name)} `].flatMap((character, index, all) => [character, character + all[index + 1]]));
  const typedGrams = getGrams(text);
  const scored = listClassNames().map((name) => {
    const grams = getGrams(name);
    const sharedCount = [...grams].filter((gram) => typedGrams.has(gram)).length;
    return { name, similarity: sharedCount / (grams.size + typedGrams.size - sharedCount) };
  });
  return scored.sort((a, b) => b.similarity - a.similarity).slice(0, MAX_SUGGESTED_CLASSES).map(({ name }) => name);
}

function createCorrectionControls(item, refreshViewer) {
  const setLabel = (label) => {
    if (label) corrections.set(item.path, { csvPath: item.csvPath ?? item.path, label });
    else corrections.delete(item.path);
    hasUnsavedCorrections = corrections.size > 0;
    getElement("corrections").hidden = !corrections.size;
    getElement("save").textContent = `Save ${formatCount(corrections.size, "label")} as corrections.csv`;
    document.querySelectorAll(".card").forEach(renderNote);
    updateClassCounts();
    refreshViewer();
  };
  const goodName = classes[goodClass]?.name;
  const createLabelButton = (label) => {
    const text = label === NEGATIVE ? NEGATIVE_NAME : label === goodName ? "Pass" : `Change to ${label}`;
    return createButton({ onclick: () => setLabel(label) }, text);
  };
  const candidates = [item.classIndex, ...(item.alternativeIndices ?? [])].map((classIndex) => classes[classIndex]?.name);
  const alternatives = new Set([goodName, item.predictedLabel, ...candidates, NEGATIVE].filter((label) => label !== undefined && label !== getOutcome(item)));

  const input = createElement("input", { ariaLabel: "Another class", placeholder: "Another class", required: true, autocomplete: "off" });
  const newClassPrompt = createElement("div", { id: "new-class-prompt", className: "row", role: "alert", hidden: true });
  input.setAttribute("list", "class-names");
  const onsubmit = (event) => {
    event.preventDefault();
    const text = input.value.trim();
    const label = findLabel(text);
    if (!text) return;
    if (label !== undefined) return setLabel(label);
    newClassPrompt.replaceChildren(createElement("p", { className: "error" }, `There is no class “${text}”.`), ...findSimilarClasses(text).map(createLabelButton),
      createButton({ id: "create-class", onclick: () => setLabel(text) }, `Create the class “${text}”`));
    newClassPrompt.hidden = false;
    newClassPrompt.scrollIntoView({ block: "nearest" });
  };
  return [
    createElement("div", { className: "row" },
      createButton({ id: "confirm-label", onclick: () => setLabel(getOutcome(item)) }, "Confirm the label"),
      ...[...alternatives].map(createLabelButton),
      corrections.has(item.path) && createButton({ onclick: () => setLabel(null) }, "Undo")),
    createElement("form", { className: "row", onsubmit }, input, createElement("button", {}, "Correct")),
    newClassPrompt,
    corrections.size > 0 && createButton({ id: "viewer-save", className: "primary", title: "Ctrl+S", onclick: saveAndShowCommands }, getElement("save").textContent),
  ];
}

// As in result files, an apostrophe prevents a spreadsheet from evaluating a label as a formula.
const escapeFormula = (label) => (/^\s*[=+\-@]/.test(label) ? `'${label}` : label);
const quoteCell = (cell) => `"${cell.replaceAll('"', '""')}"`;

function saveAndShowCommands() {
  const rows = [...corrections.values()].map(({ csvPath, label }) => `${quoteCell(csvPath)},${quoteCell(escapeFormula(label))}\r\n`);
  // Without the byte-order mark, Excel would save the file in a legacy encoding.
  const href = URL.createObjectURL(new Blob(["\ufeffpath,label\r\n", ...rows], { type: "text/csv" }));
  createElement("a", { href, download: "corrections.csv" }).click();
  hasUnsavedCorrections = false;
  viewer.dialog.close();
}

getElement("save").onclick = saveAndShowCommands;
addEventListener("keydown", (event) => {
  if (!((event.ctrlKey || event.metaKey) && event.key === "s" && corrections.size)) return;
  event.preventDefault();
  saveAndShowCommands();
});
getElement("class-names").append(...classes.map(({ name }) => new Option(name)));
addEventListener("beforeunload", (event) => hasUnsavedCorrections && event.preventDefault());
