// Answers kept side by side, for as long as the browser's tab is open.
import { shownValue } from "./controls.js";
import { button, byId, el } from "./dom.js";

const KEY = "opcost-pins";
const stored = () => JSON.parse(sessionStorage.getItem(KEY) ?? "[]");
const union = (lists) => [...new Set(lists.flat())];

function store(pins) {
  sessionStorage.setItem(KEY, JSON.stringify(pins));
  showPins();
}

export function pin({ title, lead, figures, link }, flags) {
  store([...stored().filter((each) => each.link !== link), { title, lead, figures, link, flags }]);
}

function unpin(link) {
  store(stored().filter((each) => each.link !== link));
  byId("summary").focus({ preventScroll: true });
}

export function showPins() {
  const pins = stored();
  if (!pins.length) return byId("pins").replaceChildren();
  const row = (label, cellOf) =>
    el("tr", {}, el("th", { scope: "row" }, label), ...pins.map((each) => el("td", {}, ...cellOf(each))));
  const figureRows = union(pins.map((each) => each.figures.map(({ label }) => label))).map((label) =>
    row(label, ({ figures }) => {
      const figure = figures.find((each) => each.label === label);
      return figure ? [el("b", {}, figure.value), el("small", {}, figure.range)] : [];
    }),
  );
  const textOf = (each, name) => shownValue(each.flags[name] ?? "");
  const differing = union(pins.map((each) => Object.keys(each.flags))).filter((name) =>
    pins.some((each) => textOf(each, name) !== textOf(pins[0], name)),
  );
  const table = el(
    "table",
    {},
    row("", (each) => [el("a", { href: each.link }, each.title)]),
    ...figureRows,
    ...differing.map((name) => row(name.replaceAll("_", "-"), (each) => [textOf(each, name)])),
    row("answer", (each) => [el("small", {}, each.lead)]),
    row("", (each) => [button("Unpin", () => unpin(each.link), { "aria-label": `Unpin ${each.title}` })]),
  );
  byId("pins").replaceChildren(el("h2", {}, "Pinned"), el("div", { class: "scroll" }, table));
}
