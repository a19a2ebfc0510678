// Which question is open, and what is shown for it.
import { showMessage, showProgress, showReply, showStale } from "./answer.js";
import { Refusal, call } from "./api.js";
import { button, byId, el, fileButton } from "./dom.js";
import { showFields, showFoldedValues, showRefusal } from "./fields.js";
import { Form } from "./form.js";
import { pin, showPins } from "./pins.js";

const TYPING_MS = 120;
const description = await call("GET", "/api/forms");
const forms = description.forms.map((declared) => new Form(declared, description, { changed, redraw, update }));
let current = null;
let shownOutcome;
let typing;

function update(form) {
  if (form !== current) return;
  const { outcome, asking } = form;
  showProgress(asking?.progress);
  if (outcome !== shownOutcome) {
    shownOutcome = outcome;
    showRefusal(form, outcome?.refusal);
    if (outcome?.reply) showReply(outcome.reply, () => pin(outcome.reply, outcome.flags));
    else if (outcome) showMessage(outcome.refusal.message, true);
    else showMessage(form.action ? `Describe your case, then press “${form.action}”.` : "Estimating…");
    history.replaceState(null, "", outcome?.reply?.link ?? "/");
  }
  byId("headline").hidden = Boolean(asking?.progress) && !outcome;
  showStale(Boolean(outcome) && form.isStale);
  byId("summary").setAttribute("aria-busy", Boolean(asking) || (!form.action && form.isStale));
}

function changed(form, changes) {
  const carried = Object.entries(changes).filter(([name]) => description.carried.includes(name));
  forms.forEach((each) => each.take(Object.fromEntries(carried)));
  showFoldedValues(form);
  showPresets(form);
  update(form);
  clearTimeout(typing);
  if (!form.action) typing = setTimeout(() => form.isStale && form.ask(), TYPING_MS);
}

function redraw(form, focused) {
  if (form !== current) return;
  showFields(form);
  showPresets(form);
  shownOutcome = undefined;
  update(form);
  byId(focused)?.focus();
}

// A preset holds for every question about traffic.
function applyPreset({ title, form: wanted }) {
  for (const form of forms) {
    const preset = form.presets.find((each) => each.title === title);
    if (preset) form.take({ ...Object.fromEntries(description.traffic_flags.map((name) => [name, ""])), ...preset.flags });
  }
  open(forms.find((each) => each.name === wanted && each.title === current.title) ?? current);
  byId(`preset-${title}`).focus();
}

function showPresets(form) {
  const textOf = (flags) => description.traffic_flags.map((name) => flags[name] ?? "").join(" ");
  const buttons = form.presets.map((preset) => {
    const isApplied = String(textOf(preset.flags) === textOf(form.values));
    return button(preset.title, () => applyPreset(preset), { id: `preset-${preset.title}`, "aria-pressed": isApplied });
  });
  byId("presets").replaceChildren(...buttons);
}

function radio(group, form, label, isChecked) {
  const id = `${group}-${form.name}`;
  const onchange = () => {
    open(form);
    byId(id).focus();
  };
  return el("label", {}, el("input", { type: "radio", name: group, id, checked: isChecked, onchange }), ` ${label}`);
}

function open(form) {
  current = form;
  const tabs = forms.filter((each) => each === forms.find((first) => first.title === each.title));
  byId("tabs").replaceChildren(...tabs.map((each) => radio("tab", each, each.title, each.title === form.title)));
  const choices = forms.filter((each) => each.choice && each.title === form.title);
  byId("choices").replaceChildren(...choices.map((each) => radio("choice", each, each.choice, each === form)));
  byId("choices").hidden = !choices.length;
  byId("run").textContent = form.action;
  byId("run").hidden = !form.action;
  redraw(form);
  if (!form.action && form.isStale) form.ask();
}

async function openConfig(file) {
  const form = current;
  try {
    const texts = await call("POST", "/api/configs", file);
    form.load(texts);
    open(form);
    const unread = Object.keys(texts).filter((name) => !form.field(name));
    byId("unread").textContent = unread.length ? `This question does not read ${unread.join(", ")}.` : "";
  } catch (error) {
    form.refuse(new Refusal(error.message, "config"));
  }
}

function start() {
  byId("config").dataset.flag = "config";
  byId("config").append(fileButton("Open a saved config", openConfig), el("p", { id: "unread", class: "refusal" }));
  byId("form").addEventListener("submit", (event) => {
    event.preventDefault();
    current.ask();
    if (current.action) byId("summary").focus();
  });
  byId("cancel").addEventListener("click", () => current.asking?.cancel());
  addEventListener("pagehide", () => forms.forEach((form) => form.asking?.cancel()));
  const query = new URLSearchParams(location.search);
  const linked = forms.find((form) => form.name === query.get("ask"));
  linked?.load(Object.fromEntries([...query.keys()].map((name) => [name, query.getAll(name)])));
  open(linked ?? forms[0]);
  if (linked?.action) linked.ask();
  showPins();
}

start();
