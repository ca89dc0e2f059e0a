// The client's state. Changes are applied optimistically, and rolled back if the server rejects them.
const NEGATIVE = { kind: "negative", label: "" };
const SKIPPED = { kind: "skipped", label: "" };
const MAX_UNDO_STEPS = 200;
const MAX_PERSISTED_UNDO_STEPS = 30;
const POLL_INTERVAL_MS = 1000;
const FAST_POLL_INTERVAL_MS = 250;
const OFFLINE_TOAST = "Nothing can be saved until the server responds again.";

const createClassAnnotation = (label) => ({ kind: "class", label });
const isSameAnnotation = (a, b) => a.kind === b.kind && a.label === b.label;
const isUnlabelled = (card) => card.annotation.kind === "unlabelled";
const getGoodClass = () => store.state?.goodClass ?? null;
const getNegativeName = () => (getGoodClass() === null ? "None of these" : "Defective");
const formatClassName = (name) => (getGoodClass() === null ? name : `${name === getGoodClass() ? "Pass" : "Reject"}: ${name}`);
const formatAnnotation = ({ kind, label }) => ({ unlabelled: "", class: formatClassName(label), negative: getNegativeName(), skipped: "Skipped" })[kind];

const store = {
  // The latest response of `get_state`.
  state: null,
  classes: [],
  // Each step has `undo`, the inverse changes, and `snapshot`, the grid before the change.
  undoStack: [],
  // The error of the last rejected change. It is displayed until another change succeeds.
  saveError: null,

  getClassIndex(name) {
    return this.classes.findIndex((entry) => entry.name === name);
  },

  // Applies [card, annotation] pairs. Returns false if the server is offline.
  annotateCards(pairs) {
    if (api.isOffline) {
      showToast(OFFLINE_TOAST);
      return false;
    }
    const annotations = pairs
      .filter(([card, annotation]) => !isSameAnnotation(card.annotation, annotation))
      .map(([card, after]) => ({ key: card.key, before: card.annotation, after }));
    const names = new Set(annotations.filter(({ after }) => after.kind === "class").map(({ after }) => after.label));
    const classes = [...names].filter((name) => this.getClassIndex(name) < 0).map((after) => ({ before: null, after }));
    if (annotations.length) this.submitChanges({ annotations, classes });
    return true;
  },

  submitChanges(changes) {
    this.sendUndoableChange("apply_changes", { changes });
    this.applyOptimistically(changes);
  },

  renameClass(oldName, newName, { merge }) {
    this.sendUndoableChange("rename_class", { old: oldName, new: newName, merge }, () => grid.renameSuggestedLabel(oldName, newName));
  },

  sendUndoableChange(endpoint, parameters, onSaved) {
    const step = { undo: null, snapshot: grid.createSnapshot() };
    this.undoStack = [...this.undoStack.slice(-MAX_UNDO_STEPS), step];
    this.sendChange(endpoint, parameters, (undo) => {
      step.undo = undo;
      onSaved?.();
    });
  },

  sendChange(endpoint, parameters, onSaved) {
    api.enqueueRequest(endpoint, parameters, {
      onSuccess: ({ undo, state }) => {
        this.saveError = null;
        onSaved?.(undo);
        this.applyServerState(state);
      },
      onError: ({ message }) => {
        this.saveError = `Not saved. ${message}`;
        parameters.changes?.annotations.forEach(({ key, before }) => grid.setAnnotation(key, before));
        grid.render();
        renderSaveStatus();
        this.refreshState();
      },
    });
  },

  async undoLastStep() {
    await api.queueDrained;
    if (api.isOffline) return showToast(OFFLINE_TOAST);
    this.undoStack = this.undoStack.filter(({ undo }) => undo?.annotations.length || undo?.classes.length);
    const step = this.undoStack.pop();
    if (!step) return showToast("There is nothing to undo. Change earlier labels under Your labels.");
    grid.restoreSnapshot(step.snapshot);
    this.sendChange("apply_changes", { changes: step.undo });
    this.applyOptimistically(step.undo);
    if (viewer.dialog.open) grid.openViewer();
  },

  // Undoes every step that was recorded after `lastStep`, which is undefined for all steps.
  async undoStepsAfter(lastStep) {
    await api.queueDrained;
    const laterSteps = this.undoStack.slice(this.undoStack.indexOf(lastStep) + 1);
    for (const { undo } of laterSteps) if (undo?.annotations.length) await this.undoLastStep();
  },

  applyOptimistically({ annotations, classes }) {
    for (const { before, after } of classes) {
      if (before === null && this.getClassIndex(after) < 0) this.classes.push({ name: after, exampleCount: 0, predictedCount: 0 });
    }
    for (const { key, after } of annotations) grid.setAnnotation(key, after);
    grid.render();
    renderClassList();
  },

  async refreshState() {
    const state = await api.tryRequest("get_state", { keys: grid.getKeys() });
    if (state) this.applyServerState(state);
  },

  applyServerState(state) {
    if (state.revision < this.state?.revision) return;
    this.state = state;
    // While changes are pending, the client's annotations are newer than the server's.
    if (!api.pendingRequests.length) {
      this.classes = state.classes;
      for (const [key, annotation] of Object.entries(state.annotations)) grid.setAnnotation(key, annotation);
      grid.updatePredictions(state.predictions);
      if (grid.isSpotCheck) grid.syncSpotCheck(state.spotCheckKeys);
      renderClassList();
      updateGroupOptions();
    }
    grid.render();
    renderProgress();
    renderSaveStatus();
  },
};

// The grid and the undo stack survive a reload. The annotations are stored on the server.
addEventListener("pagehide", () => {
  const persisted = { undoStack: store.undoStack.slice(-MAX_PERSISTED_UNDO_STEPS), snapshot: grid.createSnapshot() };
  sessionStorage.setItem(location.pathname, JSON.stringify(persisted));
});

async function startApplication() {
  const persisted = JSON.parse(sessionStorage.getItem(location.pathname));
  store.undoStack = persisted?.undoStack ?? [];
  if (persisted?.snapshot.cards.length) grid.restoreSnapshot(persisted.snapshot);
  else grid.openView("batch");
  await store.refreshState();
  renderFilters(persisted?.snapshot.group ?? ALL_GROUPS);
  for (;;) {
    await sleep(grid.isAwaitingPredictions() ? FAST_POLL_INTERVAL_MS : POLL_INTERVAL_MS);
    if (!document.hidden) await store.refreshState();
  }
}

addEventListener("DOMContentLoaded", startApplication);
