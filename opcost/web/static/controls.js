// The control for each kind of flag. `form` has the flags' `values`, `set`, `upload` and the server's `description`.
import { button, el, fileButton } from "./dom.js";

const UPLOAD_FOLDER = /^[0-9a-f]{16}\//;
export const shownValue = (value) => String(value).replace(UPLOAD_FOLDER, "");

function select(options, value, attributes) {
  const all = value in options ? options : { ...options, [value]: shownValue(value) };
  const node = el("select", attributes, ...Object.entries(all).map(([key, text]) => el("option", { value: key }, text)));
  node.value = value;
  return node;
}

function dropDown(field, form, options) {
  const onchange = ({ target }) => form.set({ [field.name]: target.value });
  const blank = field.name === "gpu" ? {} : { "": field.unset && `(${field.unset})` };
  return select({ ...blank, ...options }, form.values[field.name] ?? "", { id: field.name, onchange });
}

function textBox(field, form) {
  const oninput = ({ target }) => form.set({ [field.name]: target.value });
  const value = form.values[field.name];
  return el("input", { id: field.name, type: "text", value, placeholder: field.unset, autocomplete: "off", oninput });
}

// A half-typed name would be looked up on the Hub, so only a known or a finished one is asked about.
function modelSearch(field, form) {
  const { models } = form.description;
  const box = el("input", {
    id: field.name,
    type: "search",
    list: "models",
    value: shownValue(form.values.model ?? ""),
    placeholder: "Search, or give a Hugging Face id",
    spellcheck: "false",
    oninput: () => models.includes(box.value) && form.set({ model: box.value }),
    onchange: () => form.set({ model: box.value }),
    onfocus: () => box.select(),
  });
  const list = el("datalist", { id: "models" }, ...models.map((value) => el("option", { value })));
  const upload = fileButton("Upload", (file) => form.upload(field, file), { "aria-label": "Upload a config.json" });
  return el("div", { class: "row" }, box, list, upload);
}

function fileChoice(field, form) {
  const value = form.values[field.name];
  const choose = fileButton("Upload", (file) => form.upload(field, file), { id: field.name });
  const remove = button("Remove", () => form.remove(field), { "aria-label": `Remove ${shownValue(value)}` });
  return el("div", { class: "row" }, choose, value && el("span", {}, shownValue(value)), value && remove);
}

// Rows of a choice and a number, which can be added and removed.
function pairRows({ id, pairs, options, names, placeholder, onChange }) {
  const rows = el("div", { class: "rows" });
  const changed = () => onChange([...rows.children].map((row) => [row.children[0].value, row.children[1].value.trim()]));
  const addRow = ([key, value]) => {
    const remove = () => {
      row.remove();
      add.focus();
      changed();
    };
    const row = el(
      "div",
      { class: "row" },
      select(options, key, { "aria-label": names[0], onchange: changed }),
      el("input", { type: "text", value, placeholder, "aria-label": names[1], oninput: changed }),
      button("×", remove, { "aria-label": `Remove this ${names[0]}` }),
    );
    rows.append(row);
    return row;
  };
  const addUnused = () => {
    const used = [...rows.querySelectorAll("select")].map((each) => each.value);
    addRow([Object.keys(options).find((key) => !used.includes(key)) ?? used[0], ""]).firstChild.focus();
    changed();
  };
  const add = button(`Add a ${names[0]}`, addUnused);
  pairs.forEach(addRow);
  return el("div", { id, role: "group", "aria-labelledby": `${id}-name` }, rows, add);
}

function limitRows(field, form) {
  return pairRows({
    id: field.name,
    pairs: (form.values.slo ?? []).map((limit) => limit.split("=")),
    options: form.description.limits,
    names: ["limit", "its value"],
    onChange: (pairs) => form.set({ slo: pairs.filter(([, value]) => value).map((pair) => pair.join("=")) }),
  });
}

function pricedGpuRows(field, form) {
  const prices = (form.values.gpu_price ?? "").split(",");
  // A decimal comma would make two prices of one.
  const column = (pairs, place) => pairs.map((pair) => pair[place].replace(/^(\d*),(\d{1,2})$/, "$1.$2"));
  return pairRows({
    id: field.name,
    pairs: (form.values.gpu?.split(",") ?? []).map((gpu, place) => [gpu, prices[place]]),
    options: form.description.gpus,
    names: ["GPU", "its price for an hour"],
    placeholder: "price",
    onChange: (pairs) => {
      const given = column(pairs, 1);
      form.set({ gpu: column(pairs, 0).join(), gpu_price: given.some(Boolean) ? given.join() : "" });
    },
  });
}

export const CONTROLS = {
  text: textBox,
  model: modelSearch,
  file: fileChoice,
  slo: limitRows,
  switch: (field, form) => dropDown(field, form, { True: "yes", False: "no" }),
  choice: (field, form) => dropDown(field, form, Object.fromEntries(field.choices.map((each) => [each, each]))),
  gpu: (field, form) => (field.takes_list ? pricedGpuRows(field, form) : dropDown(field, form, form.description.gpus)),
};
