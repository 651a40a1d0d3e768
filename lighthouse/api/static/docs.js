// The API reference, drawn from /openapi.json.

const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));
const paragraphs = (text = "") => text.split("\n\n").map((each) => element("p", "", ...prose(each)));
const nameOf = (reference) => reference.split("/").at(-1);

// The parts of a type's name. Those of a named type open its entry.
function typeOf(schema = {}) {
  if (schema.$ref) {
    const name = nameOf(schema.$ref);
    return [Object.assign(element("a", "", name), { href: `#${name}`, onclick: () => (byId(name).open = true) })];
  }
  if (schema.anyOf) return schema.anyOf.flatMap((each, index) => [index ? " or " : "", ...typeOf(each)]);
  if (schema.enum) return [schema.enum.map((value) => JSON.stringify(value)).join(" | ")];
  if (schema.type === "array") return ["list of ", ...typeOf(schema.items)];
  if (schema.additionalProperties) return ["names to ", ...typeOf(schema.additionalProperties)];
  const [low, high] = [schema.minimum ?? schema.minLength, schema.maximum ?? schema.maxLength];
  return [(schema.type ?? "") + (high === undefined ? "" : ` (${low ?? 0} to ${high})`)];
}

// A row's first cell names it, and its last explains it.
function tableOf(header, rows) {
  const cell = (parts, index) => element("td", index === 0 ? "name" : index === header.length - 1 ? "note" : "", ...parts);
  return element(
    "table", "cards",
    element("thead", "", element("tr", "", ...header.map((text) => element("th", "", text)))),
    element("tbody", "", ...rows.map((row) => element("tr", "", ...row.map(cell)))),
  );
}

// An answer always has all its fields, so only a call's have defaults.
function fieldsTable(fields, withDefaults) {
  const fallback = ({ schema, required }) => (required ? ["required"] : "default" in schema ? [JSON.stringify(schema.default)] : []);
  return tableOf(["Field", "Type", ...(withDefaults ? ["Default"] : []), "Meaning"], fields.map((field) => [
    [element("code", "", field.name)],
    typeOf(field.schema),
    ...(withDefaults ? [fallback(field)] : []),
    prose(field.description ?? field.schema.description),
  ]));
}

function propertiesTable({ properties = {}, required = [] }) {
  const fields = Object.entries(properties).map(([name, schema]) => ({ name, schema, required: required.includes(name) }));
  return fieldsTable(fields, fields.some((field) => !field.required));
}

function operationView(method, path, operation, schemas) {
  const contentOf = (part) => Object.values(part?.content ?? {})[0] ?? {};
  const [body, result] = [operation.requestBody, operation.responses[200]].map(contentOf);
  const section = (title, ...content) => [element("h3", "", title), ...content];
  const fieldsOf = ({ schema }) => propertiesTable(schemas[nameOf(schema.$ref)]);
  const tokenVariable = operation["x-admin"] ? "{LIGHTHOUSE_ADMIN_TOKEN:-$LIGHTHOUSE_TOKEN}" : "LIGHTHOUSE_TOKEN";
  const example = curlCommand(method, path.replace("{job}", "try"), body.example, operation.security?.length !== 0 && tokenVariable);
  const answers = Object.entries(operation.responses).map(([status, each]) => [[status], typeOf(contentOf(each).schema), prose(each.description)]);
  return element(
    "details", "route",
    element("summary", "", element("code", "", `${method} ${path}`), ` ${operation.summary}`),
    ...paragraphs(operation.description),
    ...section("Example", commandView(example)),
    ...(operation.parameters ? section("Path and query", fieldsTable(operation.parameters, true)) : []),
    ...(body.schema ? section("Body", fieldsOf(body)) : []),
    ...(result.schema?.$ref ? section("Result", fieldsOf(result)) : []),
    ...section("Answers", tableOf(["Status", "Body", "Meaning"], answers)),
  );
}

const typeView = ([name, schema]) => Object.assign(
  element("details", "", element("summary", "", element("code", "", name)), ...paragraphs(schema.description), propertiesTable(schema)),
  { id: name },
);

function showReference({ info, paths, components: { schemas } }) {
  showProblem(null);
  byId("reference").replaceChildren(
    ...paragraphs(`${info.description}\n\nVersion ${info.version}. The OpenAPI document is at \`${base}/openapi.json\`.`),
    element("h2", "", "Routes"),
    ...Object.entries(paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => operationView(method.toUpperCase(), path, operation, schemas))),
    element("h2", "", "Types"),
    ...Object.entries(schemas).map(typeView),
  );
}

const loadReference = () => call("/openapi.json").then(showReference, (error) => showProblem(error, loadReference));

byId("other-page").href = `${base}/`;
loadReference();
