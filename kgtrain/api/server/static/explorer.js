// The explorer's views. Each is a function of the address after the #, and so has a link.

import { api } from "./api.js";
import { ask } from "./ask.js";
import {
  about, bar, card, counted, entity, fact, factRow, get, h, link, percent, picker, post, problem, relation, why,
} from "./parts.js";

const MOST_ROWS = 1000, TOP = 50, SHOWN = 8;
const plain = ({ name, label, type, degree }) => ({ name, label, type, degree });

function entities(rows, kind, more) {
  if (!rows.length) return h("p", null, "No entity was found.");
  return h(`ol.${kind}`, null, rows.map((row) => h("li", null, h("div", null, entity(row.name, row.label)), more(row))));
}

function found(title, text, top) {
  return card(title, async () => {
    const { rows } = await get("search", { text, top });
    return { content: entities(rows, "rows.wide", (row) => h("span.faint.small.long", null, about(row))), rows: rows.map(plain) };
  });
}

function predictions(title, load, spelled) {
  return card(title, async () => {
    const answer = await load();
    const items = answer.rows.map((row) => h("li", null,
      h("div", null, spelled(row, answer)),
      row.probability === null ? h("span.faint", null, `score ${row.score.toFixed(2)}`) : bar(row.probability),
      why(row)));
    const text = "These are the model's guesses. The higher the percentage, the likelier a guess is to be a missing fact.";
    return {
      content: items.length ? [h("p.faint.small", null, text), h("ol.rows.wide", null, items)] : h("p", null, "The model has no guess."),
      rows: answer.rows.map((row) => ({ ...factRow(row, answer), probability: row.probability, score: row.score })),
      warnings: answer.warnings,
    };
  });
}

const gap = (own, { relation: name, side }, answer) =>
  side === "tail" ? [own, " ", relation(name, answer), " …"] : ["… ", relation(name, answer), " ", own];
const asked = (name, group) => ({ [group.side === "tail" ? "head" : "tail"]: name, relation: group.relation });

function knownFacts(answer, groups, shown) {
  const own = answer.label || answer.name;
  const content = groups.map((group) => {
    const rows = group.rows.slice(0, shown), left = group.count - rows.length;
    const more = h("a.more", { href: link("predict", asked(answer.name, group)) }, left ? `${left.toLocaleString("en")} more, and guesses` : "Guess more");
    return [
      shown === SHOWN && h("h3", null, gap(own, group, answer)),
      h("ul.chips", null, rows.map((row) => h("li", null, entity(row.name, row.label))),
        h("li.small", null, shown === SHOWN ? more : left > 0 && `and ${left.toLocaleString("en")} more`)),
    ];
  });
  const rows = groups.flatMap((group) => group.rows.map((row) => {
    const labels = new Map([[answer.name, answer.label], [row.name, row.label]]);
    return { ...factRow({ ...asked(answer.name, group), [group.side]: row.name }, { ...answer, labels }), split: row.known };
  }));
  const isCut = groups.some((group) => group.count > group.rows.length);
  return {
    content: rows.length ? content : h("p", null, "There are none."), rows,
    warnings: isCut ? [`the CSV file has the first ${counted(MOST_ROWS, "fact")} of each relation`] : [],
  };
}

function drawing(row, answer) {
  const node = (name) => entity(name, answer.labels.get(name), "a.node");
  const edge = (name, kind) => h(`div.edge.${kind}`, null, h("span", null, [...relation(name, answer).childNodes]));
  const paths = row.paths.map((path) => {
    let at = row.head;
    return h("li", null, path.map(([head, name, tail], k) => {
      const isDown = head === at;
      at = isDown ? tail : head;
      return [edge(name, isDown ? "down" : "up"), k + 1 < path.length && node(at)];
    }));
  });
  const own = h("li", null, edge(row.relation, row.known ? "down" : "down.guess"));
  return h("figure.drawing", { "aria-label": "The supporting paths" }, node(row.head), h("ul.paths", null, own, paths), node(row.tail));
}

const VIEWS = {
  async ""() {
    const model = await get("model");
    const facts = Object.values(model.triples).reduce((sum, count) => sum + count, 0);
    return [
      h("h1", null, "Explore the graph"),
      h("p", null,
        `It has ${counted(model.entities, "entity", "entities")}, ${counted(model.relations, "relation")} and ${counted(facts, "known fact")}. `,
        "Search for an entity to see its facts and those that are likely to be missing, or ",
        h("a", { href: "#/ask" }, "ask a question of several conditions"), "."),
      found("Entities with the most facts", "", 12),
    ];
  },

  async search(values) {
    await get("model"); // which asks for the token, if there is one
    return [h("h1", null, `Search for “${values.get("text")}”`), found("Entities", values.get("text"), TOP)];
  },

  async entity(values) {
    const answer = await get("entity", { name: values.get("name"), top: MOST_ROWS })
      .catch((error) => Promise.reject(Object.assign(error, { showsOthers: true })));
    const { name } = answer;
    const similar = card("Similar entities", async () => {
      const { rows, warnings } = await post("similar", { name });
      const content = entities(rows, "rows", (row) => h("span.faint.small", null, `cosine ${row.score.toFixed(2)}`));
      return { content, rows: rows.map((row) => ({ ...plain(row), cosine: row.score })), warnings };
    });
    const degree = answer.facts.reduce((sum, group) => sum + group.count, 0);
    return [
      h("h1", null, answer.label || name),
      h("p.faint", null, [about({ ...answer, degree: null }), counted(degree, "known fact"), ""].filter((text, k) => k || text).join(" · "),
        h("a", { href: link("ask", { name }) }, "Ask a question about it")),
      h("div.columns", null, predictions("Likely missing facts", () => get("missing", { name }), fact), similar),
      card("Known facts", async () => knownFacts(answer, answer.facts, SHOWN)),
    ];
  },

  async predict(values) {
    const side = values.has("head") ? "tail" : "head", name = values.get("head") ?? values.get("tail");
    const answer = await get("entity", { name, top: MOST_ROWS }), group = { side, relation: values.get("relation") };
    const known = answer.facts.filter((each) => each.side === side && each.relation === group.relation);
    const load = () => post("predict", { ...asked(answer.name, group), top: 20 });
    return [
      h("h1", null, gap(entity(answer.name, answer.label), group, answer)),
      h("div.columns", null,
        predictions("Likely missing facts", load, (row) => entity(row.name, row.label)),
        card("Known facts", async () => knownFacts(answer, known, MOST_ROWS))),
    ];
  },

  async why(values) {
    const { side, head, ...rest } = Object.fromEntries(values);
    const ends = side === "head" ? { candidates: [head], include_known: true } : { head };
    const answer = await post("predict", { ...rest, ...ends, paths: 10 }), [row] = answer.rows;
    [row.paths, row.rules] = [row.paths.slice(0, 3), row.rules?.slice(0, 5)];
    const guess = row.probability === null ? "" : `The model gives it a probability of ${percent(row.probability)}.`;
    const facts = (own) => own.map(([head, relation, tail]) => ({ head, relation, tail }));
    const paths = card("Supporting paths", async () => ({
      content: [
        h("p.faint.small", null, row.paths.length
          ? "Solid arrows are known facts. Paths are evidence to weigh, and not a proof."
          : "No path of known facts is among the strongest evidence."),
        drawing(row, answer),
      ],
      rows: row.paths.flatMap((path, k) => facts(path).map((own) => ({ path: k + 1, ...factRow(own, answer) }))),
      warnings: answer.warnings,
    }));
    const rules = row.rules?.length > 0 && card("Rules that apply", async () => ({
      content: [
        h("p.faint.small", null, "Each row has known facts that speak for this one. Its bar shows how often such a conclusion is known to hold in the graph."),
        h("ol.rows.wide", null, row.rules.map((rule) => h("li", null,
          h("ul", null, facts(rule.grounding).map((own) => h("li", null, fact(own, answer)))),
          h("span.faint.small", null, `held ${counted(rule.support, "time")}`), bar(rule.confidence)))),
      ],
      rows: row.rules.map(({ rule, confidence, support }) => ({ rule, confidence, support })),
    }));
    return [h("h1", null, fact(row, answer)), h("p", null, row.known ? "This fact is known." : `This fact is not known. ${guess}`), paths, rules];
  },

  ask,
  api,
};

function signIn() {
  const input = h("input", { type: "password", required: true, pattern: "[ -~]+", "aria-label": "Token", autocomplete: "off" });
  function onsubmit(event) {
    event.preventDefault();
    sessionStorage.setItem("token", input.value.trim());
    show();
  }
  return [
    h("h1", null, "This server needs its token"),
    sessionStorage.getItem("token") && h("div", { role: "alert" }, "That token is not the right one."),
    h("form.card", { onsubmit }, h("p", null, "Whoever started the server has it."), input, h("div.actions", null, h("button.main", null, "Continue"))),
  ];
}

const main = document.querySelector("main");
let turn = 0;

async function show() {
  const own = ++turn, [, name, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)/);
  const view = !location.hash && location.pathname.endsWith("/docs") ? "api" : name;
  const content = await (Object.hasOwn(VIEWS, view) ? VIEWS[view] : VIEWS[""])(new URLSearchParams(query)).catch(
    (error) => (error.status === 401 ? signIn() : [h("h1", null, "This cannot be shown"), problem(error)]));
  if (own !== turn) return;
  main.replaceChildren(h("div", null, content));
  document.title = `${main.querySelector("h1").textContent} – kgtrain`;
  scrollTo(0, 0);
  if (own > 1) main.focus({ preventScroll: true });
}

const search = picker({ label: "Search for an entity", onpick: ({ name }) => go("entity", { name }) });
function go(view, values) {
  location.hash = link(view, values);
  search.set(null);
}
document.querySelector("#search").append(search.element);
document.querySelector("#search").addEventListener("submit", (event) => {
  event.preventDefault();
  go("search", { text: search.name });
});
addEventListener("hashchange", show);
show();
