// The view of the OpenAPI description, with a form to try each address.

import { h, send } from "./parts.js";

const LIMITS = { minimum: "at least", maximum: "at most", maxItems: "most items:", maxLength: "most characters:", default: "default:" };

function described(schema) {
  const own = { ...schema.anyOf?.[0], ...schema };
  const kind = own.enum?.join(" | ") ?? own.type + (own.items ? ` of ${own.items.type}s` : "");
  const limits = Object.entries(LIMITS).filter(([key]) => key in own).map(([key, text]) => `${text} ${JSON.stringify(own[key])}`);
  return [own.description, " ", h("span.faint", null, [kind, ...limits].join(", "))];
}

function operation(path, method, spec, schemas) {
  const body = schemas[spec.requestBody?.content["application/json"].schema.$ref.split("/").pop()];
  const fields = body
    ? Object.entries(body.properties).map(([name, schema]) => ({ name, schema, required: body.required?.includes(name) }))
    : spec.parameters ?? [];
  const given = h("textarea", { rows: 3, "aria-label": "The fields, as JSON" }, JSON.stringify(body?.examples?.[0] ??
    Object.fromEntries(fields.filter((field) => field.required).map((field) => [field.name, "NAME"]))));
  const output = h("pre", { "aria-live": "polite", tabindex: 0 });

  async function onsubmit(event) {
    event.preventDefault();
    try {
      const response = await (body ? send(`.${path}`, given.value) : send(`.${path}?${new URLSearchParams(JSON.parse(given.value))}`));
      output.textContent = `${response.status} ${JSON.stringify(await response.json(), null, 1)}`;
    } catch (error) {
      output.textContent = error.message;
    }
  }
  return h("details.card", null,
    h("summary", null, h("code.tag", null, `${method.toUpperCase()} ${path}`), " ", spec.description),
    h("table.small", null, fields.map((field) =>
      h("tr", null, h("th", null, field.name), h("td", null, field.required && "Required. ", described(field.schema))))),
    h("form", { onsubmit }, given, h("button.main", null, "Send"), output));
}

export async function api() {
  const { info, paths, components } = await (await send("openapi.json")).json();
  return [
    h("h1", null, "The API"),
    h("p", null, info.description, " Programs can read this page as ", h("a", { href: "openapi.json" }, "openapi.json"), "."),
    Object.entries(paths).map(([path, methods]) =>
      Object.entries(methods).map(([method, spec]) => operation(path, method, spec, components.schemas))),
  ];
}
