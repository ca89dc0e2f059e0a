// Keyboard shortcuts. Letters always start a class name, so typing one never triggers a command.

// A digit is a shortcut, but may also start a name, as in `1-litre bottle` or `3d print`. It is
// executed at once and recorded here, so that a letter that follows within the timeout can undo
// it. The timeout is longer after a separator, which is rarely meant as a shortcut there.
const DIGIT_TIMEOUT_MS = 700;
const SEPARATOR_TIMEOUT_MS = 1500;
let typedPrefix = null;

function getTypedPrefix({ timeStamp }) {
  const timeout = /\d$/.test(typedPrefix?.text) ? DIGIT_TIMEOUT_MS : SEPARATOR_TIMEOUT_MS;
  return typedPrefix && timeStamp - typedPrefix.timeStamp < timeout ? typedPrefix : null;
}

// Must run before the key's action, to record the state to which the prefix is rolled back.
function extendTypedPrefix(event) {
  const { key, timeStamp } = event;
  const prefix = getTypedPrefix(event);
  if (key.length > 1) return null;
  if (prefix) return { ...prefix, text: prefix.text + key, timeStamp };
  if (!/\d/.test(key)) return null;
  return { text: key, timeStamp, lastStep: store.undoStack.at(-1), card: grid.getCurrentCard(), wasViewerOpen: viewer.dialog.open };
}

function openClassInput(event, text) {
  const prefix = getTypedPrefix(event);
  if (prefix && !prefix.wasViewerOpen) viewer.dialog.close();
  classInput.open(text, prefix);
}

// Returns the function to run for a key press, or a falsy value if the key has no action.
function getKeyAction(event) {
  const { key, code, shiftKey, target } = event;
  const isViewerOpen = viewer.dialog.open;
  if (event.ctrlKey || event.metaKey) return key === "z" && !shiftKey && (() => store.undoLastStep());
  if (event.altKey) return null;
  // The physical key also counts, since some layouts need Shift for digits.
  const digit = /^\d$/.test(key) ? key : !shiftKey && !/^\p{L}$/u.test(key) && /^Digit(\d)$/.exec(code)?.[1];
  if (digit) {
    const shortcutClass = store.classes[(Number(digit) + 9) % 10];
    return () => (shortcutClass ? grid.annotateCards(() => createClassAnnotation(shortcutClass.name)) : openClassInput(event, digit));
  }
  if (/^\p{L}$/u.test(key)) return () => openClassInput(event, key);
  if (key === "Enter" && shiftKey) return () => isViewerOpen || grid.confirmAllPredictions();
  if ((key === "Enter" || key === " ") && target.matches("button, summary, input")) return null;
  const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -grid.countColumns(), ArrowDown: grid.countColumns() }[key];
  if (offset) return !isViewerOpen && (() => grid.selectCard(grid.currentIndex + offset, shiftKey));
  return {
    Enter: () => grid.confirmSelection(),
    " ": () => (isViewerOpen ? viewer.dialog.close() : grid.openViewer()),
    "-": () => grid.annotateCards(() => NEGATIVE),
    Delete: () => grid.annotateCards(() => NEGATIVE),
    ".": () => grid.annotateCards(() => SKIPPED),
    Backspace: () => store.undoLastStep(),
    Escape: !isViewerOpen && (() => grid.selectCard(grid.currentIndex)),
    "?": () => getElement("shortcuts").showModal(),
  }[key] ?? (key.length === 1 && (() => openClassInput(event, key)));
}

addEventListener("keydown", (event) => {
  if (document.querySelector("dialog[open]:not(#viewer)") || event.target.matches("input:not([type=checkbox]), select")) return;
  const action = getKeyAction(event);
  if (event.key === "Shift") return;
  const extendedPrefix = extendTypedPrefix(event);
  if (action) event.preventDefault();
  // Key repeat must not label images that the user has not reviewed.
  if (action && (!event.repeat || event.key.startsWith("Arrow"))) action();
  typedPrefix = getElement("class-dialog").open ? null : extendedPrefix;
});
addEventListener("pointerdown", () => { typedPrefix = null; });

getElement("show-shortcuts").onclick = () => getElement("shortcuts").showModal();
for (const closeButton of document.querySelectorAll("[data-closes]")) closeButton.onclick = () => closeButton.closest("dialog").close();
for (const dialog of document.querySelectorAll("dialog")) dialog.onclose = () => grid.focusCurrentCard();
