// A reply on the page: the answer first, then what can be done with it, then the report.
import { button, byId, el } from "./dom.js";

const COPIED_MS = 1500;
const DOWNLOADS = { yaml: "Config", csv: "CSV", html: "Report" };
let downloadUrls = [];

function copyButton(label, text, attributes) {
  const copy = async ({ target }) => {
    await navigator.clipboard.writeText(text);
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = label), COPIED_MS);
  };
  return button(label, copy, attributes);
}

const copyable = (pre, what) =>
  el("div", { class: "command" }, pre, copyButton("Copy", pre.textContent, { "aria-label": `Copy ${what}` }));

// A browser would break a line at any of a flag's hyphens.
const unbroken = (text) =>
  text.split(/(--[\w-]+)/).map((part, place) => (place % 2 ? el("span", { class: "flag" }, part) : part));

function downloads(files) {
  downloadUrls.forEach((url) => URL.revokeObjectURL(url));
  downloadUrls = Object.values(files).map((text) => URL.createObjectURL(new Blob([text])));
  return Object.keys(files).map((name, place) =>
    el("a", { class: "button", href: downloadUrls[place], download: name }, `↓ ${DOWNLOADS[name.split(".").pop()]}`),
  );
}

function figureTile({ label, value, range }) {
  const bounds = range && el("dd", { class: "range" }, range);
  return el("div", {}, el("dt", {}, label), el("dd", { class: "value" }, value), bounds);
}

export function showMessage(text, isRefusal = false) {
  byId("headline").replaceChildren(el("p", { class: isRefusal ? "lead refused" : "lead" }, text));
  byId("actions").replaceChildren();
  byId("details").replaceChildren();
}

export function showReply(reply, onPin) {
  const ranges = reply.figures.some((each) => each.range) ? "Below a figure is its 90% range. " : "";
  byId("headline").replaceChildren(
    el("p", { class: "lead" }, ...unbroken(reply.lead)),
    el("dl", { class: "figures" }, ...reply.figures.map(figureTile)),
    el("p", { class: "soft" }, ranges + reply.rests_on),
  );
  const link = new URL(reply.link, location).href;
  const notes = reply.notes.map((note) => el("li", {}, ...unbroken(note)));
  byId("actions").replaceChildren(
    el("ul", { class: "notes", "aria-label": "Notes" }, ...notes),
    el("div", { class: "buttons" }, button("Pin", onPin), copyButton("Copy link", link), ...downloads(reply.files)),
    copyable(el("pre", { id: "command" }, ...unbroken(reply.command)), "the command line"),
  );
  // The reports' code has escaped all text in it.
  byId("details").innerHTML = reply.html;
  for (const pre of byId("details").querySelectorAll("pre")) {
    pre.replaceWith(copyable(pre.cloneNode(true), pre.previousElementSibling?.textContent ?? "this command"));
  }
}

// An answer to an earlier question is dimmed, and cannot be pinned or copied for the present one.
export function showStale(isStale) {
  for (const id of ["headline", "actions", "details"]) byId(id).classList.toggle("stale", isStale);
  byId("actions").inert = isStale;
}

export function showProgress(progress) {
  const box = byId("progress");
  if (!progress && box.contains(document.activeElement)) byId("summary").focus();
  box.hidden = !progress;
  byId("progress-text").textContent = progress?.text ?? "";
  const bar = box.querySelector("progress");
  if (progress?.share) bar.value = progress.share;
  else bar.removeAttribute("value");
}
