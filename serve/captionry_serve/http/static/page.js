import { fetchJson, setApiKey } from "./client.js";
import { copyToClipboard, downloadFile, formatCsv, formatTsv } from "./export.js";

const CAPTIONS_PER_IMAGE = 3;
const NON_RETRYABLE_STATUSES = [400, 413];

const getElement = (id) => document.getElementById(id);
const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

let cards = [];
let isConnected = false;

function setStatus(text, className = "") {
  Object.assign(getElement("status"), { textContent: text, className });
}

function getSelectedModels() {
  return isConnected ? [...new Set([getElement("model").value, getElement("second").value])].filter(Boolean) : [];
}

function getVisibleResults() {
  return cards.flatMap((card) => getSelectedModels().map((model) => card.results.get(model)));
}

function getCompletedRows() {
  return getVisibleResults().flatMap((result) => result.row ?? []);
}

// One model's captions for one image. `row` is null while the request is pending.
class CaptionResult {
  row = null;
  view = cloneTemplate("result");

  constructor(card, model) {
    this.card = card;
    this.model = model;
    this.view.querySelector("h2").textContent = model;
  }

  renderText(text, className, action) {
    Object.assign(this.view.querySelector(".text"), { textContent: text, className: `text ${className}` });
    const button = this.view.querySelector("button");
    Object.assign(button, { hidden: !action, textContent: action?.label, onclick: action?.onClick });
    button.ariaLabel = action ? `${action.label}: ${this.card.file.name}, ${this.model}` : null;
  }

  async requestCaptions() {
    const { file, abortController } = this.card;
    const query = new URLSearchParams({ model: this.model, n: CAPTIONS_PER_IMAGE });
    const onRetry = () => this.renderText("The server is busy. Trying again…", "waiting");
    this.row = null;
    this.renderText("Captioning…", "waiting");
    try {
      const response = await fetchJson(`caption?${query}`, { body: file, signal: abortController.signal, onRetry });
      this.row = { image: file.name, ...response };
      this.renderText(response.caption, "", { label: "Copy", onClick: () => copyAndReport(response.caption) });
      const createListItem = ({ caption }) => Object.assign(document.createElement("li"), { textContent: caption });
      this.view.querySelector(".alternatives").replaceChildren(...response.alternatives.map(createListItem));
    } catch (error) {
      this.row = { image: file.name, model: this.model, error: error.message };
      const retryAction = { label: "Try again", onClick: () => this.retryRequest() };
      this.renderText(error.message, "error", NON_RETRYABLE_STATUSES.includes(error.status) ? null : retryAction);
      if (error.status === 401) getElement("key-form").hidden = false;
    }
    updateSummary();
  }

  retryRequest() {
    this.requestCaptions();
    updateSummary();
  }
}

function createCard(file) {
  const view = cloneTemplate("card");
  const image = view.querySelector("img");
  image.loading = "lazy";
  image.src = URL.createObjectURL(file);
  image.onerror = () => {
    image.hidden = true;
  };
  view.querySelector("figcaption").textContent = file.name;
  return { file, view, results: new Map(), abortController: new AbortController() };
}

function addFiles(files) {
  const newCards = [...files].map(createCard);
  cards.push(...newCards);
  // New cards come first, so that they are visible on a small screen.
  getElement("results").prepend(...newCards.map((card) => card.view));
  updateCards();
}

// Shows the selected models' results on each card, and requests those that are missing.
function updateCards() {
  const models = getSelectedModels();
  for (const card of cards) {
    for (const model of models.filter((name) => !card.results.has(name))) {
      const result = new CaptionResult(card, model);
      card.results.set(model, result);
      result.requestCaptions();
    }
    card.view.querySelector(".results").replaceChildren(...models.map((model) => card.results.get(model).view));
  }
  updateSummary();
}

function clearCards() {
  for (const card of cards) {
    card.abortController.abort();
    URL.revokeObjectURL(card.view.querySelector("img").src);
    card.view.remove();
  }
  cards = [];
  updateSummary();
  getElement("pick").focus();
}

function updateSummary() {
  getElement("actions").hidden = !cards.length;
  if (!isConnected) return;
  const rows = getCompletedRows();
  const pendingCount = getVisibleResults().length - rows.length;
  const errorCount = rows.filter((row) => row.error).length;
  if (pendingCount) {
    setStatus(`Waiting for ${formatCount(pendingCount, "caption")}`, "waiting");
  } else if (cards.length) {
    setStatus(formatCount(rows.length - errorCount, "caption") + (errorCount ? `, ${errorCount} failed` : ""));
  } else {
    setStatus("");
  }
}

async function copyAndReport(text) {
  try {
    await copyToClipboard(text);
    setStatus("Copied");
  } catch {
    setStatus("The browser denied access to the clipboard. Select the text, or download it.", "error");
  }
}

async function loadModels() {
  getElement("reconnect").hidden = true;
  setStatus("Loading the models. This takes longer if no replica is running.", "waiting");
  try {
    const { models } = await fetchJson("models");
    if (!isConnected) {
      const createOptions = () => models.map((model) => new Option(model.name));
      getElement("model").replaceChildren(...createOptions());
      getElement("second").replaceChildren(new Option("none", ""), ...createOptions());
    }
    getElement("second").parentElement.hidden = models.length < 2;
    getElement("model").disabled = false;
    if (getElement("key-form").contains(document.activeElement)) getElement("pick").focus();
    getElement("key-form").hidden = true;
    isConnected = true;
    updateCards();
  } catch (error) {
    if (error.status === 401) {
      setStatus(getElement("key").value ? "The API key is invalid." : "This server requires an API key.", "error");
      getElement("key-form").hidden = false;
      getElement("key").focus();
    } else {
      setStatus(error.message, "error");
      getElement("reconnect").hidden = false;
    }
  }
}

function handleDragEvent(event) {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type !== "drop") return;
  if (event.dataTransfer.files.length) addFiles(event.dataTransfer.files);
  else setStatus("The dropped item is not a file. Save the image first, or copy and paste it.", "error");
}

getElement("pick").onclick = () => getElement("files").click();
getElement("files").onchange = ({ target }) => {
  addFiles(target.files);
  target.value = "";
};
getElement("model").onchange = updateCards;
getElement("second").onchange = updateCards;
getElement("reconnect").onclick = loadModels;
getElement("key-form").onsubmit = (event) => {
  event.preventDefault();
  setApiKey(getElement("key").value);
  loadModels();
};
getElement("copy").onclick = () => copyAndReport(formatTsv(getCompletedRows()));
getElement("csv").onclick = () => downloadFile("captions.csv", formatCsv(getCompletedRows()));
getElement("json").onclick = () => downloadFile("captions.json", JSON.stringify(getCompletedRows(), null, 1));
getElement("clear").onclick = clearCards;

document.addEventListener("paste", (event) => addFiles(event.clipboardData.files));
for (const eventType of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(eventType, handleDragEvent);
}
loadModels();
