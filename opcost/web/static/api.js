const POLL_MS = 200;
const UNREACHABLE = "the server does not answer. Start `opcost web` again.";

export class Refusal extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

export async function call(method, path, body) {
  const response = await fetch(path, { method, body, keepalive: method === "DELETE" }).catch(() => {
    throw new Refusal(UNREACHABLE);
  });
  const reply = await response.json().catch(() => ({}));
  if (!response.ok) throw new Refusal(reply.message ?? "the server failed. Its log says why.", reply.field);
  return reply;
}

export async function upload(file, mostBytes) {
  if (file.size > mostBytes) {
    throw new Refusal(`${file.name} is over the limit of ${mostBytes / 2 ** 20} MiB. Use the command line.`);
  }
  return (await call("PUT", `/api/uploads/${encodeURIComponent(file.name)}`, file)).id;
}

// One question on its way. `reply` is null if it was cancelled.
export class Asking {
  #job = null;
  #isCancelled = false;
  progress = null;

  constructor(path, flags, onProgress, after) {
    this.reply = this.#ask(path, flags, onProgress, after);
  }

  async #ask(path, flags, onProgress, after) {
    await after;
    if (this.#isCancelled) return null;
    let reply = await call("POST", path, JSON.stringify(flags));
    if (!reply.state) return reply;
    this.#job = `/api/jobs/${reply.id}`;
    while (reply.state === "running") {
      this.progress = reply.progress ?? this.progress ?? { text: "Starting" };
      onProgress();
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      reply = await call(this.#isCancelled ? "DELETE" : "GET", this.#job);
    }
    if (reply.refusal) throw new Refusal(reply.refusal.message, reply.refusal.field);
    return reply.reply;
  }

  // It resolves when the server is free for the next question.
  cancel() {
    this.#isCancelled = true;
    if (this.#job) call("DELETE", this.#job).catch(() => {});
    return this.reply.catch(() => {});
  }
}
