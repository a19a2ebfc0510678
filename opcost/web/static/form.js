// One question's flags, and the last that came of asking it.
import { Asking, Refusal, upload } from "./api.js";

const SWITCH_VALUES = { true: "True", yes: "True", on: "True", false: "False", no: "False", off: "False" };

export class Form {
  asking = null;
  // A reply or a refusal, with the flags that it is for.
  outcome = null;
  #replaced = {};

  // `page` is told when the flags change, when the fields must be drawn again, and when there is news.
  constructor(declared, description, page) {
    Object.assign(this, declared, { description, page, values: { ...declared.example } });
  }

  field(name) {
    return this.fields.find((field) => field.name === name);
  }

  get isStale() {
    return JSON.stringify(this.outcome?.flags) !== JSON.stringify(this.values);
  }

  // A blank value leaves a flag to its default.
  take(changes) {
    const entries = Object.entries({ ...this.values, ...changes });
    this.values = Object.fromEntries(entries.filter(([name, value]) => this.field(name) && value?.length));
  }

  set(changes) {
    this.take(changes);
    this.page.changed(this, changes);
  }

  // From a link or a config, in which each flag has a list of texts.
  load(texts) {
    this.values = {};
    for (const [name, items] of Object.entries(texts)) {
      const control = this.field(name)?.control;
      const text = items.join();
      const value = control === "switch" ? (SWITCH_VALUES[text.toLowerCase()] ?? text) : text;
      this.take({ [name]: control === "slo" ? items : value });
    }
  }

  async upload(field, file) {
    try {
      const id = await upload(file, this.description.max_upload_bytes);
      const replaced = field.replaces.filter((name) => name in this.values && name !== field.name);
      this.#replaced[field.name] ??= Object.fromEntries(replaced.map((name) => [name, this.values[name]]));
      this.take(Object.fromEntries(replaced.map((name) => [name, ""])));
      this.set({ [field.name]: id });
      this.page.redraw(this, field.name);
    } catch (error) {
      this.refuse(new Refusal(error.message, field.name));
    }
  }

  remove(field) {
    this.values = { ...this.#replaced[field.name], ...this.values };
    delete this.#replaced[field.name];
    this.set({ [field.name]: "" });
    this.page.redraw(this, field.name);
  }

  refuse(refusal) {
    this.outcome = { flags: this.values, refusal };
    this.page.update(this);
  }

  async ask() {
    const flags = this.values;
    const asking = new Asking(this.path, flags, () => this.page.update(this), this.asking?.cancel());
    this.asking = asking;
    this.page.update(this);
    const outcome = await asking.reply.then(
      (reply) => reply && { flags, reply },
      (refusal) => ({ flags, refusal }),
    );
    if (this.asking !== asking) return;
    this.asking = null;
    this.outcome = outcome ?? this.outcome;
    this.page.update(this);
  }
}
