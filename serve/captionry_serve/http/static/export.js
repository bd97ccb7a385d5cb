// Exporting results to the clipboard and to files.
const CSV_COLUMNS = ["image", "model", "version", "caption", "log_probability", "confidence", "error"];
const DOWNLOAD_TIMEOUT_MS = 60_000;

export async function copyToClipboard(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // The Clipboard API requires a secure context, which plain HTTP from another machine is not.
  const setClipboardData = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", setClipboardData, { once: true });
  if (!document.execCommand("copy")) throw new Error("The browser rejected the copy command.");
}

export function formatTsv(rows) {
  const formatCell = (text) => escapeFormula(text).replace(/\s/g, " ");
  return rows.map((row) => [row.image, row.model, row.caption ?? row.error].map(formatCell).join("\t")).join("\n");
}

export function formatCsv(rows) {
  const records = rows.map((row) => CSV_COLUMNS.map((column) => formatCsvCell(row[column])));
  const lines = [CSV_COLUMNS, ...records].map((cells) => cells.join(","));
  return `\ufeff${lines.join("\r\n")}\r\n`;
}

export function downloadFile(fileName, text) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text]));
  link.download = fileName;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_TIMEOUT_MS);
}

// A missing value, or the null confidence of an uncalibrated model, is an empty cell.
function formatCsvCell(value) {
  if (typeof value === "number") return value;
  return `"${escapeFormula(value ?? "").replaceAll('"', '""')}"`;
}

// Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula.
function escapeFormula(text) {
  return /^[\s"]*[=+\-@]/.test(text) ? `'${text}` : text;
}
