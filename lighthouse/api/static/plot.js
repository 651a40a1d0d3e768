// Steps over time, with failures and heals marked.

const MARKS = { failure: ["✕", "bad", 16], progress_lost: ["✕", "bad", 16], heal: ["▲", "good", 32] };
const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { hour12: false });

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Whole, round numbers that span the range.
function ticks(low, high) {
  const rough = Math.max((high - low) / 4, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.max(Math.ceil(high / gap) - first, 1) + 1 }, (_, index) => (first + index) * gap);
}

function drawPlot(svg, points, events) {
  const { width, height } = svg.getBoundingClientRect();
  if (!points.length) return svg.replaceChildren(shape("text", { x: 16, y: 28 }, "No steps have been reported yet."));
  const marked = events.filter((event) => MARKS[event.kind] && event.time >= points[0].time);
  const [start, last] = [points[0].time, Math.max(points.at(-1).time, ...marked.map((event) => event.time))];
  const span = Math.max(last - start, 10);
  const levels = ticks(Math.min(...points.map((each) => each.min_step)), Math.max(...points.map((each) => each.max_step)));
  const [left, right, top, bottom] = [76, width - 36, 40, height - 26];
  const x = (time) => left + ((time - start) / span) * (right - left);
  const y = (step) => bottom - ((step - levels[0]) / (levels.at(-1) - levels[0])) * (bottom - top);
  const line = (field) => `M${points.map((each) => `${x(each.time)},${y(each[field])}`).join("L")}`;
  const shares = width > 600 ? [0, 0.25, 0.5, 0.75, 1] : [0, 1];

  svg.replaceChildren(
    ...levels.flatMap((step) => [
      shape("line", { class: "grid", x1: left, x2: right, y1: y(step), y2: y(step) }),
      shape("text", { x: left - 8, y: y(step) + 4, "text-anchor": "end" }, step.toLocaleString()),
    ]),
    ...shares.map((share) => start + share * span).map((time) =>
      shape("text", { x: x(time), y: height - 8, "text-anchor": "middle" }, clock(time))),
    shape("path", { class: "lag", d: line("min_step") }),
    shape("path", { d: line("max_step") }),
    ...marked.flatMap(({ kind, time, detail }) => {
      const [symbol, tone, level] = MARKS[kind];
      return [
        shape("line", { class: `mark ${tone}`, x1: x(time), x2: x(time), y1: level + 3, y2: bottom }),
        shape("text", { class: tone, x: x(time), y: level, "text-anchor": "middle" }, symbol, shape("title", {}, detail)),
      ];
    }),
  );
}

function drawLoss(svg, points) {
  const { width, height } = svg.getBoundingClientRect();
  const range = (field) => [Math.min(...points.map((each) => each[field])), Math.max(...points.map((each) => each[field]))];
  const [[low, high], [first, last]] = [range("loss"), range("max_step")];
  const x = (step) => 76 + ((step - first) / (last - first || 1)) * (width - 112);
  const y = (loss) => height - 26 - ((loss - low) / (high - low || 1)) * (height - 46);
  svg.replaceChildren(
    ...[...new Set([low, (low + high) / 2, high])].flatMap((loss) => [
      shape("line", { class: "grid", x1: 76, x2: width - 36, y1: y(loss), y2: y(loss) }),
      shape("text", { x: 68, y: y(loss) + 4, "text-anchor": "end" }, loss.toPrecision(4)),
    ]),
    ...[first, last].map((step) => shape("text", { x: x(step), y: height - 8, "text-anchor": "middle" }, step.toLocaleString())),
    shape("path", { d: `M${points.map((each) => `${x(each.max_step)},${y(each.loss)}`).join("L")}` }),
  );
}
