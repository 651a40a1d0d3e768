// The API reference, drawn from /openapi.json.

const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));
const nameOf = (reference) => reference.split("/").at(-1);

function typeOf(schema = {}) {
  if (schema.$ref) return nameOf(schema.$ref);
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" or ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.type === "array") return `list of ${typeOf(schema.items)}`;
  const [low, high] = [schema.minimum ?? schema.minLength, schema.maximum ?? schema.maxLength];
  return (schema.type ?? "") + (high === undefined ? "" : ` (${low ?? 0} to ${high})`);
}

function tableOf(header, rows) {
  const line = (tag, texts) => element("tr", "", ...texts.map((text) => element(tag, "", ...prose(text))));
  const body = element("tbody", "", ...rows.map((row) => line("td", row)));
  return element("div", "scroll", element("table", "", element("thead", "", line("th", header)), body));
}

function fieldsTable(fields) {
  return tableOf(["Field", "Type", "Default", "Meaning"], fields.map(({ name, schema, required, description }) => [
    `\`${name}\``, typeOf(schema), required ? "required" : JSON.stringify(schema.default), description ?? schema.description,
  ]));
}

function propertiesTable({ properties = {}, required = [] }) {
  return fieldsTable(Object.entries(properties).map(([name, schema]) => ({ name, schema, required: required.includes(name) })));
}

function operationView(method, path, operation, schemas) {
  const schemaOf = (part) => Object.values(part?.content ?? {})[0]?.schema;
  const body = schemaOf(operation.requestBody);
  const answers = Object.entries(operation.responses).map(([status, each]) => [status, typeOf(schemaOf(each)), each.description]);
  return element(
    "details", "",
    element("summary", "", element("code", "", `${method.toUpperCase()} ${path}`), ` ${operation.summary}`),
    element("p", "", ...prose(operation.description)),
    ...(operation.parameters ? [element("h3", "", "Path and query"), fieldsTable(operation.parameters)] : []),
    ...(body ? [element("h3", "", "Body"), propertiesTable(schemas[nameOf(body.$ref)])] : []),
    element("h3", "", "Answers"),
    tableOf(["Status", "Body", "Meaning"], answers),
  );
}

byId("other-page").href = `${base}/`;
call("/openapi.json").then(({ info, paths, components: { schemas } }) => byId("reference").append(
  element("p", "", ...prose(`${info.description} Version ${info.version}. The OpenAPI document is at \`${base}/openapi.json\`.`)),
  element("h2", "", "Routes"),
  ...Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => operationView(method, path, operation, schemas))),
  element("h2", "", "Types"),
  ...Object.entries(schemas).map(([name, schema]) => element(
    "details", "", element("summary", "", element("code", "", name)), element("p", "", ...prose(schema.description)),
    propertiesTable(schema),
  )),
), (error) => show("problem", error.message));
