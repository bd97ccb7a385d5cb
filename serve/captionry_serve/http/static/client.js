// The HTTP client. It limits concurrent requests, and retries with backoff after a 503.
const MAX_CONCURRENT_REQUESTS = 4;
const MAX_ATTEMPTS = 8;

let apiKey = "";
let activeRequestCount = 0;
const waiters = [];

export function setApiKey(value) {
  apiKey = value.trim();
}

// Returns the parsed response. An HTTP error is thrown as an Error with a `status` property.
export async function fetchJson(path, { body, signal, onRetry } = {}) {
  await acquireRequestSlot();
  try {
    for (let attempt = 1; ; attempt++) {
      const response = await sendRequest(path, body, signal);
      const content = await response.json().catch(() => ({}));
      if (response.ok) return content;
      if (response.status !== 503 || attempt === MAX_ATTEMPTS) {
        const error = new Error(content.error ?? `The server responded with status ${response.status}.`);
        error.status = response.status;
        throw error;
      }
      onRetry?.();
      const delaySeconds = attempt * (Number(response.headers.get("Retry-After")) || 1);
      await new Promise((resolve) => setTimeout(resolve, 1000 * delaySeconds));
    }
  } finally {
    releaseRequestSlot();
  }
}

async function acquireRequestSlot() {
  if (activeRequestCount < MAX_CONCURRENT_REQUESTS) activeRequestCount++;
  else await new Promise((resolve) => waiters.push(resolve));
}

function releaseRequestSlot() {
  const resumeWaiter = waiters.shift();
  if (resumeWaiter) resumeWaiter();
  else activeRequestCount--;
}

async function sendRequest(path, body, signal) {
  const headers = { "Content-Type": "application/octet-stream" };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  try {
    return await fetch(path, { method: body ? "POST" : "GET", body, headers, signal });
  } catch {
    throw new Error("The server cannot be reached, or the file cannot be read.");
  }
}
