// The class list, and the dialog that renames, merges and removes a class.
const getShortcut = (classIndex) => "1234567890"[classIndex] ?? "";

function renderClassList() {
  const list = getElement("classes");
  // Existing rows are reused, to preserve the focus and a click in progress.
  store.classes.forEach(({ name, exampleCount, thumbnailKey }, index) => {
    let row = list.children[index];
    if (row?.dataset.name !== name) {
      const newRow = createClassRow(name, index);
      if (row) row.replaceWith(newRow);
      else list.append(newRow);
      row = newRow;
    }
    setText(row.querySelector(".name"), formatClassName(name));
    row.querySelector(".count").textContent = formatInteger(exampleCount);
    if (row.dataset.thumbnailKey === (thumbnailKey ?? "")) return;
    row.dataset.thumbnailKey = thumbnailKey ?? "";
    row.querySelector(".thumbnail").replaceWith(createThumbnail(thumbnailKey && `image/small/${thumbnailKey}`, "", async () => ""));
  });
  while (list.children.length > store.classes.length) list.lastChild.remove();
}

function createClassRow(name, index) {
  const assignButton = createButton({ className: "assign", title: name, onclick: () => grid.annotateCards(() => createClassAnnotation(name)) },
    createElement("kbd", {}, getShortcut(index)),
    createElement("span", { className: "thumbnail" }),
    createElement("span", { className: "name" }, name),
    createElement("span", { className: "count" }));
  const editButton = createButton({ className: "edit", ariaLabel: `Rename or merge ${name}`, title: "Rename or merge", onclick: () => openEditDialog(name) }, "⋯");
  const row = applyClassColour(createElement("li", {}, assignButton, editButton), index);
  row.dataset.name = name;
  return row;
}

function openEditDialog(name) {
  const dialog = getElement("edit-dialog");
  const mergePrompt = getElement("merge-prompt");
  const nameInput = getElement("new-name");
  const otherNames = store.classes.map((entry) => entry.name).filter((other) => other !== name);
  const renameClass = (newName, options) => {
    dialog.close();
    store.renameClass(name, newName, options);
    grid.focusCurrentCard();
  };
  const submitRename = async (event) => {
    event.preventDefault();
    await api.queueDrained;
    const newName = await api.tryRequest("resolve_class_name", { text: nameInput.value, renamed_class: name });
    if (newName === undefined) return dialog.close();
    if (!otherNames.includes(newName)) return renameClass(newName, { merge: false });
    mergePrompt.firstChild.textContent = `There is already a class “${newName}”. Merge “${name}” into it?`;
    mergePrompt.hidden = false;
    getElement("confirm-merge").onclick = () => renameClass(newName, { merge: true });
  };
  const submitMerge = (event) => {
    event.preventDefault();
    renameClass(getElement("merge-target").value, { merge: true });
  };
  mergePrompt.hidden = true;
  nameInput.oninput = () => { mergePrompt.hidden = true; };
  nameInput.value = name;
  getElement("edit-title").textContent = name;
  getElement("merge-target").replaceChildren(new Option("Merge into…", ""), ...otherNames.map((other) => new Option(other, other)));
  getElement("rename").onsubmit = submitRename;
  Object.assign(getElement("merge"), { onsubmit: submitMerge, hidden: !otherNames.length });
  getElement("remove-class").hidden = store.classes[store.getClassIndex(name)].exampleCount > 0;
  getElement("remove-class").onclick = () => {
    dialog.close();
    store.submitChanges({ annotations: [], classes: [{ before: name, after: null }] });
  };
  dialog.showModal();
  nameInput.select();
}
