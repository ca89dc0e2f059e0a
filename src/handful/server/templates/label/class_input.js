// The dialog in which a class name is typed. Enter accepts the text as typed; Tab completes it.
const MAX_OPTIONS = 50;
const normalizeName = (text) => text.normalize().trim().replace(/\s+/g, " ");

// Returns the class that `text` spells, ignoring case unless it is a single letter.
function findClassName(text) {
  const names = store.classes.map(({ name }) => name);
  return names.includes(text) ? text : names.find((name) => text.length > 1 && name.toLowerCase() === text.toLowerCase());
}

const classInput = {
  // Each has a `name`. With `keepsShortcuts`, the prefix is not part of that name.
  options: [],
  highlightedIndex: 0,
  // The keys that were executed as shortcuts just before the first letter; see keyboard.js.
  prefix: null,

  open(text = "", prefix = null) {
    this.prefix = prefix;
    const input = getElement("class-input");
    input.value = `${prefix?.text ?? ""}${text}`;
    getElement("class-dialog").showModal();
    this.renderImage();
    this.updateOptions();
    input.setSelectionRange(input.value.length, input.value.length);
  },

  // While a batch loads, the dialog accepts text, and shows the image once it has arrived.
  renderImage() {
    if (!getElement("class-dialog").open) return;
    const card = this.prefix?.card ?? grid.getCurrentCard();
    getElement("class-dialog-image").replaceChildren(card ? createCardThumbnail(card) : "");
  },

  updateOptions() {
    const typed = normalizeName(getElement("class-input").value);
    const lowerTyped = typed.toLowerCase();
    const exactMatch = findClassName(typed);
    const matches = store.classes.map(({ name }) => name).filter((name) => name.toLowerCase().includes(lowerTyped));
    const completions = matches.filter((name) => name.toLowerCase().startsWith(lowerTyped));
    const names = new Set([...(typed ? [exactMatch ?? typed] : []), ...completions, ...matches]);
    this.options = [...names].slice(0, MAX_OPTIONS).map((name) => ({ name }));
    // `1` and then `hat`, where `hat` is a class and `1hat` is not, are two labels.
    const digits = this.prefix?.text ?? "";
    const remainder = /^\d+$/.test(digits) && typed.startsWith(digits) && findClassName(typed.slice(digits.length));
    if (remainder && exactMatch === undefined) this.options.unshift({ name: remainder, keepsShortcuts: true });
    getElement("class-options").replaceChildren(...this.options.map((option, index) => {
      const { name, keepsShortcuts } = option;
      const classIndex = store.getClassIndex(name);
      const content = classIndex < 0 ? ["New class: ", createElement("b", {}, name)] : [createSwatch(classIndex), name, keepsShortcuts && ", for the next image"];
      const completionHint = typed && index === 1 && classIndex >= 0 && createElement("kbd", {}, "Tab");
      return createElement("li", { id: `class-option-${index}`, role: "option", onclick: () => this.submitOption(option) }, ...content, completionHint);
    }));
    this.highlightOption(typed ? 0 : -1);
  },

  highlightOption(index) {
    this.highlightedIndex = index;
    [...getElement("class-options").children].forEach((option, other) => { option.ariaSelected = other === index; });
    getElement("class-input").setAttribute("aria-activedescendant", `class-option-${index}`);
    getElement(`class-option-${index}`)?.scrollIntoView({ block: "nearest" });
  },

  // Returns false if there is no class to complete the text to.
  completeName() {
    const name = this.options[Math.max(this.highlightedIndex, 1)]?.name;
    if (this.highlightedIndex < 0 || store.getClassIndex(name) < 0) return false;
    getElement("class-input").value = name;
    this.updateOptions();
    return true;
  },

  async submitOption(option) {
    if (!option) return;
    const prefix = option.keepsShortcuts ? null : this.prefix;
    if (!prefix?.card && grid.isLoading && grid.cards.length) return; // The image is not displayed yet.
    this.prefix = null;
    getElement("class-dialog").close();
    if (prefix) await store.undoStepsAfter(prefix.lastStep);
    if (grid.cards.length) grid.annotateCards(() => createClassAnnotation(option.name));
    else store.submitChanges({ annotations: [], classes: [{ before: null, after: option.name }] });
  },

  // Cancelling a name also cancels what its first characters did as shortcuts.
  cancelInput() {
    if (this.prefix && !getElement("class-dialog").open) store.undoStepsAfter(this.prefix.lastStep);
    if (!getElement("class-dialog").open) this.prefix = null;
  },
};

getElement("new-class").onclick = () => classInput.open();
getElement("class-dialog").addEventListener("close", () => classInput.cancelInput());
getElement("class-input").oninput = () => classInput.updateOptions();
getElement("class-input").onkeydown = (event) => {
  const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const optionCount = classInput.options.length;
  if (event.isComposing) return;
  if (offset) classInput.highlightOption((classInput.highlightedIndex + offset + optionCount) % optionCount);
  else if (event.key === "Enter") classInput.submitOption(classInput.options[classInput.highlightedIndex]);
  else if (!(event.key === "Tab" && !event.shiftKey && classInput.completeName())) return;
  event.preventDefault();
  event.stopPropagation();
};
