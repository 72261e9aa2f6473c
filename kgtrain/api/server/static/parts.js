// What the views are made of. Names reach the page only as text nodes and attribute values.

export function h(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false) element.setAttribute(key, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const link = (view, values) => `#/${view}?${new URLSearchParams(values)}`;
export const counted = (count, one, many = `${one}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

export function send(address, body) {
  const token = sessionStorage.getItem("token");
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${token}`;
  return fetch(address, { method: body === undefined ? "GET" : "POST", headers, body });
}

async function answerOf(sent) {
  const response = await sent.catch(() => Promise.reject(new Error("the server does not answer")));
  const answer = await response.json().catch(() => ({ detail: response.statusText }));
  if (!response.ok) throw Object.assign(new Error(answer.detail), answer, { status: response.status });
  for (const kind of ["labels", "relation_labels"]) answer[kind] = new Map(Object.entries(answer[kind] ?? {}));
  return answer;
}

export const get = (path, values) => answerOf(send(`api/${path}?${new URLSearchParams(values)}`));
export const post = (path, body) => answerOf(send(`api/${path}`, JSON.stringify(body)));

export const entity = (name, label, tag = "a") =>
  h(tag, { href: link("entity", { name }), title: name }, label || name);

// A long relation may break after its separators, and so need not break within a word.
export const relation = (name, answer) =>
  h("span.relation", { title: name },
    (answer.relation_labels.get(name) ?? name).split(/(?<=[/._])/).map((part) => [part, h("wbr")]));

export const fact = (row, answer) => [
  entity(row.head, answer.labels.get(row.head)), " ", relation(row.relation, answer), " ",
  entity(row.tail, answer.labels.get(row.tail)),
];

// A fact's probability depends on the end that was asked for, which is the row's `name`.
export const why = ({ head, relation, tail, name }) =>
  h("a", { href: link("why", { head, relation, tail, side: name === head ? "head" : "tail" }) }, "Why?");
export const percent = (share) => (share < 0.01 ? "<1%" : share > 0.99 ? ">99%" : `${Math.round(100 * share)}%`);

export function bar(share, text = percent(share)) {
  const filled = h("span");
  filled.style.width = `${100 * Math.max(share, 0)}%`;
  return h("span.share", null, h("span", null, filled), h("span", null, text));
}

function csvField(value) {
  if (typeof value !== "string") return value ?? "";
  // A spreadsheet would run the text as a formula.
  return `"${value.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"`;
}

function download(name, rows) {
  const lines = [Object.keys(rows[0]), ...rows.map(Object.values)].map((row) => row.map(csvField).join(","));
  // The first character tells Excel that the file is in UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" }));
  h("a", { href, download: `${name}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const factRow = (row, answer) => ({
  head: row.head, head_label: answer.labels.get(row.head) ?? "",
  relation: row.relation, relation_label: answer.relation_labels.get(row.relation) ?? "",
  tail: row.tail, tail_label: answer.labels.get(row.tail) ?? "",
});

export function problem(error) {
  const others = error.suggestions?.map((name) => h("li", null, entity(name)));
  const text = error.message.replace(/^./, (letter) => letter.toUpperCase());
  return h("div", { role: "alert" }, text, error.showsOthers && h("ul.chips", null, others));
}

// `load` gives the card's `content`, with any `rows` to download and `warnings` to show.
export function card(title, load) {
  const heading = h("header", null, h("h2", null, title));
  const body = h("div", { "aria-live": "polite" }, h("p.faint", null, "Working…"));
  const section = h("section.card", { "aria-label": title, "aria-busy": "true" }, heading, body);
  load().then(
    ({ content, rows, warnings }) => {
      body.replaceChildren(h("div", null, content, warnings?.map((text) => h("p.note.small", null, `Note: ${text}.`))));
      const onclick = () => download(title.toLowerCase().replaceAll(" ", "-"), rows);
      if (rows?.length) heading.append(h("button", { type: "button", onclick }, "Download CSV"));
    },
    (error) => body.replaceChildren(problem(error)),
  ).finally(() => section.removeAttribute("aria-busy"));
  return section;
}

let pickers = 0;

// A field that suggests entities or relations. Its `name` is that of the choice, or else the text.
export function picker({ label, relations = false, first = [], chosen = null, onpick = () => {} }) {
  const id = `choices-${++pickers}`;
  const list = h("ul", { id, role: "listbox", "aria-label": label, tabindex: -1, hidden: "" });
  const input = h("input", {
    role: "combobox", placeholder: label, "aria-label": label, "aria-controls": id, maxlength: 200,
    "aria-autocomplete": "list", "aria-expanded": "false", autocomplete: "off", spellcheck: "false",
  });
  let choices = [], place = -1, turn = 0, timer;

  function show(found, at = -1) {
    [choices, place] = [found, at];
    list.replaceChildren(...found.map((choice, k) =>
      h("li", { id: `${id}-${k}`, role: "option", "aria-selected": `${k === at}`, onclick: () => pick(choice) },
        choice.label || choice.name, " ", h("span.faint.small", null, about(choice)))));
    list.hidden = !found.length;
    input.setAttribute("aria-expanded", `${!list.hidden}`);
    input.setAttribute("aria-activedescendant", at < 0 ? "" : `${id}-${at}`);
    list.children[at]?.scrollIntoView({ block: "nearest" });
  }
  function close() {
    turn++;
    clearTimeout(timer);
    show([]);
  }
  function set(choice) {
    chosen = choice;
    input.value = choice?.label || choice?.name || "";
  }
  function pick(choice) {
    set(choice);
    close();
    onpick(choice);
  }
  async function suggest() {
    const own = ++turn, text = chosen ? "" : input.value;
    const variables = first.filter((each) => `${each.name} ${each.label}`.includes(text.toLowerCase()));
    const { rows } = await get("search", { text, relations, top: 8 }).catch(() => ({ rows: [] }));
    if (own === turn) show([...variables, ...rows]);
  }

  input.addEventListener("input", () => {
    chosen = null;
    close();
    timer = setTimeout(suggest, 100);
  });
  input.addEventListener("click", () => (chosen && input.select(), suggest()));
  input.addEventListener("blur", close);
  list.addEventListener("mousedown", (event) => event.preventDefault()); // the field keeps the focus
  input.addEventListener("keydown", (event) => {
    const count = choices.length;
    if (event.key === "ArrowDown") count ? show(choices, (place + 1) % count) : suggest();
    else if (event.key === "ArrowUp" && count) show(choices, (place < 1 ? count : place) - 1);
    else if (event.key === "Enter" && place >= 0) pick(choices[place]);
    else return void (["Escape", "Enter"].includes(event.key) && close());
    event.preventDefault();
  });
  set(chosen);
  const typed = () => first.find((each) => each.label === input.value.trim())?.name ?? input.value.trim();
  return { element: h("div.picker", null, input, list), input, set, get name() { return chosen?.name ?? typed(); } };
}

export const about = (row) =>
  [row.label && !row.isVariable && row.name, row.type, row.degree != null && counted(row.degree, "training fact")]
    .filter(Boolean).join(" · ");
