// The API client. Changes are queued, sent in order, and retried while the server is unreachable.
const OFFLINE_MESSAGE = "The server is not responding. Run the same `handful label` command again, and open the URL that it prints.";
const REQUEST_TIMEOUT_MS = 60_000;
const RETRY_DELAY_MS = 1000;

// The server rejected the request. A network failure is any other error.
class ApiError extends Error {}

const api = {
  isOffline: false,
  pendingRequests: [],
  queueDrained: Promise.resolve(),

  async sendRequest(endpoint, parameters = {}) {
    let response, body;
    try {
      response = await fetch(endpoint, { method: "POST", body: JSON.stringify(parameters), signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
      // A restarted server has another secret. Its 403 response is not JSON, so it counts as offline.
      body = response.status === 500 ? { error: "Internal server error. See the terminal for details." } : await response.json();
    } catch (error) {
      this.setOffline(true);
      throw error;
    }
    this.setOffline(false);
    if (!response.ok) throw new ApiError(body.error);
    return body;
  },

  // Sends a request once. Returns undefined if it fails, and displays the server's error, if any.
  async tryRequest(endpoint, parameters) {
    try {
      return await this.sendRequest(endpoint, parameters);
    } catch (error) {
      if (error instanceof ApiError) showToast(error.message);
    }
  },

  // Changes are idempotent, so the request is retried until the server responds.
  enqueueRequest(endpoint, parameters, { onSuccess, onError }) {
    this.pendingRequests.push(parameters);
    this.queueDrained = this.queueDrained.then(async () => {
      let response, apiError;
      while (!response && !apiError) {
        try {
          response = await this.sendRequest(endpoint, { ...parameters, keys: grid.getKeys() });
        } catch (error) {
          if (error instanceof ApiError) apiError = error;
          else await sleep(RETRY_DELAY_MS);
        }
      }
      this.pendingRequests.shift();
      if (response) onSuccess(response);
      else onError(apiError);
    });
    renderSaveStatus();
  },

  hasPendingChange(key) {
    return this.pendingRequests.some(({ changes }) => changes?.annotations.some((change) => change.key === key));
  },

  setOffline(isOffline) {
    if (isOffline === this.isOffline) return;
    this.isOffline = isOffline;
    renderSaveStatus();
  },
};

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function createCardThumbnail({ key, path }, size = "small") {
  const src = `image/${size}/${key}`;
  const getErrorMessage = () => fetch(src).then((response) => response.text(), () => "The server is not responding");
  return createThumbnail(src, path, getErrorMessage);
}

let toastTimer;

function showToast(text) {
  Object.assign(getElement("toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => { getElement("toast").hidden = true; }, 2000 + 40 * text.length);
}

addEventListener("beforeunload", (event) => {
  if (api.pendingRequests.length) event.preventDefault();
});
