// The save status, the progress panel, spot checks and the Finish dialog.
const MAX_LISTED_FILE_ERRORS = 5;

// Unchanged text is not reassigned, since a screen reader would announce it again.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function renderSaveStatus() {
  const pendingCount = api.pendingRequests.length;
  const pendingText = pendingCount ? `Not saved: your last ${pendingCount === 1 ? "change" : `${pendingCount} changes`}.` : "All your labels are saved.";
  const error = api.isOffline ? `${OFFLINE_MESSAGE} ${pendingText}` : store.saveError ?? store.state?.error;
  setText(getElement("error-banner"), error ?? "");
  getElement("error-banner").hidden = !error;
  const hasFailed = store.saveError || (pendingCount && api.isOffline);
  setText(getElement("save-status"), hasFailed ? "Not saved" : pendingCount ? "Saving…" : "Saved");
}

function renderProgress() {
  const { stoppingStatus, labelledCount, imageCount, unreadCount, labelIssueCount, readErrors, readErrorCount } = store.state;
  setText(getElement("headline"), stoppingStatus.headline);
  setText(getElement("advice"), stoppingStatus.advice);
  getElement("progress").classList.toggle("may-stop", stoppingStatus.mayStop);
  getElement("show-finish").classList.toggle("primary", stoppingStatus.mayStop);
  getElement("meter-labelled").style.width = `${100 * labelledCount / Math.max(imageCount, 1)}%`;
  getElement("meter-accuracy").style.width = `${100 * (stoppingStatus.accuracy ?? 0)}%`;
  const unreadText = unreadCount ? `; encoding ${formatInteger(unreadCount)}` : "";
  setText(getElement("label-count"), `You labelled ${formatInteger(labelledCount)} of ${formatInteger(imageCount)}${unreadText}`);
  Object.assign(getElement("label-issue-count"), {
    textContent: labelIssueCount,
    hidden: !labelIssueCount,
    title: `${formatCount(labelIssueCount, "label")} may be wrong`,
  });
  const errorButton = getElement("read-errors");
  errorButton.hidden = !readErrorCount;
  setText(errorButton, `${formatCount(readErrorCount, "file")} could not be read`);
  errorButton.onclick = () => showMessageDialog(errorButton.textContent, readErrors);
  renderSpotCheck();
  renderExportStatus();
}

function showMessageDialog(title, paragraphs) {
  getElement("message-title").textContent = title;
  getElement("message-text").replaceChildren(...paragraphs.map((text) => createElement("p", {}, text)));
  getElement("message-dialog").showModal();
}

let wasSpotCheckActive = false;
let isSpotCheckRequestPending = false;

function renderSpotCheck() {
  const { spotCheckKeys, spotCheckResult: result, hasPredictions, labelledCount, imageCount } = store.state;
  const isActive = spotCheckKeys.length > 0;
  const canStart = hasPredictions && labelledCount !== imageCount;
  setText(getElement("spot-check"), isActive ? "Cancel the check" : "Spot check");
  getElement("spot-check").disabled = isSpotCheckRequestPending || !(isActive || canStart);
  const resultButton = getElement("spot-check-result");
  resultButton.hidden = !result;
  if (result) {
    setText(resultButton, result.headline);
    resultButton.onclick = () => showMessageDialog(result.headline, [result.advice]);
    if (wasSpotCheckActive) resultButton.click();
  }
  wasSpotCheckActive = isActive;
}

getElement("spot-check").onclick = async () => {
  const endpoint = store.state.spotCheckKeys.length ? "cancel_spot_check" : "start_spot_check";
  getElement("spot-check").disabled = isSpotCheckRequestPending = true;
  await api.queueDrained;
  if (await api.tryRequest(endpoint) !== undefined) grid.openView("batch");
  isSpotCheckRequestPending = false;
  store.refreshState();
};

// Whether this tab has requested an export since the dialog was opened.
let isExportRequested = false;

getElement("show-finish").onclick = async () => {
  const outputs = await api.tryRequest("get_output_paths");
  if (!outputs) return;
  for (const name of ["model", "table", "copies"]) getElement(`finish-${name}`).textContent = outputs[name];
  getElement("finish").dataset.command = outputs.command;
  isExportRequested = Boolean(store.state.exportStatus?.isRunning);
  renderExportStatus();
  getElement("finish").showModal();
  getElement("finish-save").focus();
};

getElement("finish-save").onclick = async () => {
  await api.queueDrained;
  await api.tryRequest("start_export", { copies: getElement("finish-copy").checked });
  grid.isFrozen = false; // The displayed cards then receive the exported predictions.
  await store.refreshState();
  isExportRequested = true;
  renderExportStatus();
};

function formatExportProgress() {
  const { unreadCount, laterStageCount, unscoredCount } = store.state;
  if (unreadCount) return `Encoding the last ${formatCount(unreadCount, "image")}…`;
  if (laterStageCount) return `Running the full encoder on ${formatCount(laterStageCount, "image")}…`;
  return unscoredCount ? `Scoring ${formatCount(unscoredCount, "image")}…` : "Saving…";
}

function createExportSummary({ isRunning, error, messages, fileErrors = [] }) {
  const createParagraph = (text, className = "") => createElement("p", { className }, text);
  if (isRunning) return [createParagraph(formatExportProgress())];
  if (error) return [createParagraph(error, "error")];
  if (!messages) return [];
  const unlistedCount = fileErrors.length - MAX_LISTED_FILE_ERRORS;
  return [
    ...messages.map((message) => createParagraph(message)),
    ...fileErrors.slice(0, MAX_LISTED_FILE_ERRORS).map((message) => createParagraph(`Omitted: ${message}`, "error")),
    unlistedCount > 0 ? createParagraph(`And ${formatInteger(unlistedCount)} more.`, "error") : "",
    createParagraph("To label more images with this model:"),
    createElement("code", {}, getElement("finish").dataset.command),
    createParagraph("You can close this page, and stop the command with Ctrl-C.", "hint"),
  ];
}

function renderExportStatus() {
  const exportStatus = (isExportRequested && store.state.exportStatus) || {};
  const { isRunning, error, messages } = exportStatus;
  const container = getElement("finish-status");
  const signature = JSON.stringify([isRunning && formatExportProgress(), error, messages]);
  if (container.dataset.signature === signature) return;
  container.dataset.signature = signature;
  setText(getElement("finish-title"), messages ? "The results are saved" : "Save the results");
  getElement("finish-outputs").hidden = Boolean(messages);
  getElement("finish-save").hidden = Boolean(isRunning || messages);
  container.replaceChildren(...createExportSummary(exportStatus));
  if (getElement("finish").open && getElement("finish-save").hidden) getElement("finish").querySelector("[data-closes]").focus();
}

getElement("error-banner").onclick = () => {
  store.saveError = null;
  renderSaveStatus();
};
