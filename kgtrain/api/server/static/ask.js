// The view that builds a question of several conditions.

import { bar, card, entity, fact, get, h, link, picker, post, why } from "./parts.js";

const ANSWER = { name: "?answer", label: "the answer", isVariable: true };
const VARIABLES = [ANSWER, ...["A", "B", "C"].map((x) => ({ name: `?${x}`, label: `something (${x})`, isVariable: true }))];
const MOST_CONDITIONS = 8, TOP = 50;

async function choiceOf(name, relations) {
  const variable = !relations && VARIABLES.find((each) => each.name === name);
  if (variable || !name) return variable || null;
  const { rows } = await get("search", { text: name.slice(0, 200), relations, top: 20 });
  return rows.find((row) => row.name === name) ?? { name };
}

async function condition(holds, names, onremove) {
  const kind = h("select", { "aria-label": "Kind of condition" },
    h("option", { value: "where" }, "It holds that"),
    h("option", { value: "without", selected: !holds }, "It is not so that"));
  const fields = await Promise.all(["Head", "Relation", "Tail"].map(async (label, k) => {
    const relations = k === 1;
    const field = picker({ label, relations, first: relations ? [] : VARIABLES, chosen: await choiceOf(names[k], relations) });
    field.input.required = true;
    return field;
  }));
  const remove = h("button", { type: "button", onclick: () => onremove(element) }, "Remove");
  const element = h("div.condition", { role: "group", "aria-label": "Condition" }, kind, fields.map((f) => f.element), remove);
  return Object.assign(element, { read: () => [kind.value, fields.map((field) => field.name)] });
}

function answers(question) {
  return card("Answers", async () => {
    const answer = await post("query", { ...question, select: ANSWER.name, top: TOP });
    const step = (own) => h("li.small", null, fact(own, answer), " ",
      own.known ? h("span.tag", null, "known") : [h("span.tag.guess", null, "predicted"), " ", why(own)]);
    const items = answer.rows.map((row) => h("li", null,
      h("div", null, h("strong", null, entity(row.name, row.label)), h("ul", null, row.links.map(step))),
      bar(row.score, row.score.toFixed(2))));
    const text = "A score of 1 means that every link is known. A lower one orders the guesses, and is not a probability.";
    const spelled = (own) => `${own.head} ${own.relation} ${own.tail} (${own.known ? "known" : "predicted"})`;
    return {
      content: items.length ? [h("p.faint.small", null, text), h("ol.rows.wide", null, items)] : h("p", null, "No entity meets the conditions."),
      rows: answer.rows.map((row) => ({ ...row, links: row.links.map(spelled).join(" | ") })),
      warnings: answer.warnings,
    };
  });
}

export async function ask(values) {
  await get("model"); // which asks for the token, if there is one
  const question = values.has("question") ? JSON.parse(values.get("question")) : null;
  const list = h("div");
  const add = h("button", { type: "button" }, "Add a condition");
  const changed = () => (add.disabled = list.children.length >= MOST_CONDITIONS);
  const made = (holds, names) => condition(holds, names, (element) => (element.remove(), changed(), add.focus()));
  const start = question ?? { where: [[ANSWER.name, "", values.get("name") ?? ""]] };
  list.append(...await Promise.all(
    ["where", "without"].flatMap((kind) => (start[kind] ?? []).map((names) => made(kind === "where", names)))));
  changed();
  add.addEventListener("click", async () => {
    list.append(await made(true, [ANSWER.name, "", ""]));
    changed();
    list.lastChild.querySelectorAll("input")[1].focus();
  });
  const isNew = h("input", { type: "checkbox", checked: Boolean(start.skip_known) });

  function onsubmit(event) {
    event.preventDefault();
    const asked = { where: [], without: [], skip_known: isNew.checked };
    for (const [kind, names] of [...list.children].map((each) => each.read())) asked[kind].push(names);
    location.hash = link("ask", { question: JSON.stringify(asked) });
  }
  const isAsked = question?.where?.some((names) => names.includes(ANSWER.name));
  return [
    h("h1", null, "Ask a question"),
    h("p.faint", null,
      "Each condition is a fact with a gap. Put “the answer” in the place of what you look for, and " +
      "use “something (A)” to join two conditions through an entity that you do not know."),
    h("form.card", { onsubmit }, list, h("div.actions", null,
      h("button.main", null, "Find answers"), add, h("label", null, isNew, "Leave out answers that are already known"))),
    question && (isAsked ? answers(question) : h("div", { role: "alert" }, "Put “the answer” into a condition that holds.")),
  ];
}
