// A form's fields: the first few, the rest folded away by topic, and a refusal beside its own.
import { CONTROLS, shownValue } from "./controls.js";
import { byId, el } from "./dom.js";

const PRICE_HINT = "Put in your own price.";
const WIDE = ["model", "file", "slo"];
const comparesGpus = (form) => form.fields.some((field) => field.name === "gpu" && field.takes_list);

function fieldBox(field, form) {
  const isFirst = form.first.includes(field.name);
  const isPriced = field.name === "gpu" && field.takes_list;
  const control = CONTROLS[field.control](field, form);
  const label = isPriced ? "GPUs to compare, and prices per hour" : field.label;
  const name = el(control.role ? "span" : "label", { class: "name", id: `${field.name}-name`, for: field.name }, label);
  const isWhole = WIDE.includes(field.control) || isPriced || field.name === "api_price";
  const hasHelp = !isFirst || field.control === "file" || field.name === "api_price";
  const help = isPriced || field.name === "gpu_price" ? PRICE_HINT : hasHelp && field.help;
  return el(
    "div",
    { class: isWhole ? "field whole" : "field", "data-flag": field.name, title: `${field.option}: ${field.help}` },
    name,
    control,
    help && el("p", { class: "help" }, help),
  );
}

export function showFields(form) {
  const fields = form.fields.filter((field) => !(field.name === "gpu_price" && comparesGpus(form)));
  const first = form.first.flatMap((name) => fields.filter((field) => field.name === name));
  byId("first").replaceChildren(...first.map((field) => fieldBox(field, form)));
  const topics = new Map();
  for (const field of fields.filter((each) => !first.includes(each))) {
    topics.set(field.topic, [...(topics.get(field.topic) ?? []), field]);
  }
  const wasOpen = [...byId("folded").querySelectorAll("[open]")].map((each) => each.dataset.topic);
  const folds = [...topics].map(([topic, members]) =>
    el(
      "details",
      { "data-topic": topic, open: wasOpen.includes(topic) },
      el("summary", {}, `${topic} `, el("span")),
      el("div", { class: "fields" }, ...members.map((field) => fieldBox(field, form))),
    ),
  );
  byId("folded").replaceChildren(...folds);
  showFoldedValues(form);
}

// So that no setting counts unseen.
export function showFoldedValues(form) {
  for (const fold of byId("folded").children) {
    const names = [...fold.querySelectorAll("[data-flag]")].map((box) => box.dataset.flag);
    const given = names.filter((name) => name in form.values);
    const texts = given.map((name) => `${name.replaceAll("_", "-")} ${shownValue(form.values[name])}`);
    fold.querySelector("summary span").textContent = texts.join(", ");
  }
}

export function showRefusal(form, refusal) {
  byId("refusal")?.remove();
  for (const each of document.querySelectorAll("[aria-invalid]")) {
    each.removeAttribute("aria-invalid");
    each.removeAttribute("aria-describedby");
  }
  const name = refusal?.field === "gpu_price" && comparesGpus(form) ? "gpu" : refusal?.field;
  const box = name && document.querySelector(`[data-flag="${CSS.escape(name)}"]`);
  if (!box) return;
  box.after(el("p", { id: "refusal", class: "refusal" }, refusal.message));
  box.closest("details")?.setAttribute("open", "");
  for (const control of box.querySelectorAll("input, select")) {
    control.setAttribute("aria-invalid", "true");
    control.setAttribute("aria-describedby", "refusal");
  }
}
