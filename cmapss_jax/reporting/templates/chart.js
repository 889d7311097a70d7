// Renders a serialized Chart of plotting.py as SVG. Text enters the DOM only as text nodes.
const getElement = id => document.getElementById(id);
const PLOT_AREA = { left: 66, right: 328, top: 16, bottom: 185 };
const MILLISECONDS_PER_DAY = 86_400_000;
const LEGEND_SYMBOLS = { band: "\u2588", line: "\u2014", dashes: "- -", dots: "\u2022", stems: "|" };

function appendElement(parent, tag, attributes = {}, text = "") {
  const isSvg = tag === "svg" || parent instanceof SVGElement;
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

// Returns round ticks for `values`, and the linear scale from their range to the pixel range [start, end].
function makeAxis(values, start, end, paddingFraction = 0) {
  let min = Math.min(...values);
  let max = Math.max(...values);
  if (min === max) {
    max += 1;
    if (min !== 0) min -= 1;
  }
  max += paddingFraction * (max - min);
  const magnitude = 10 ** Math.floor(Math.log10((max - min) / 5));
  const step = magnitude * [1, 2, 5, 10].find(factor => (max - min) / (magnitude * factor) <= 5.5);
  const firstIndex = Math.ceil(min / step);
  const ticks = Array.from({ length: 7 }, (_, index) => (firstIndex + index) * step + 0).filter(tick => tick <= max);
  return { ticks, toPixel: value => start + (end - start) * (value - min) / (max - min) };
}

function formatTick(value) {
  const size = Math.abs(value);
  if (size > 0 && size < 1e-4) return value.toExponential(2);
  return value.toLocaleString("en", { maximumSignificantDigits: 7, notation: size < 1e6 ? "standard" : "compact" });
}

// Returns up to four [x, label] ticks at midnights, for `x` in days since `originDay`, which counts from 1970.
function makeDateTicks(x, originDay) {
  const firstDay = Math.ceil(originDay + x[0]);
  const lastDay = Math.floor(originDay + x.at(-1));
  const formatDay = day => new Date(day * MILLISECONDS_PER_DAY).toISOString().slice(0, 10);
  if (lastDay < firstDay) return [[x[0], formatDay(lastDay)]];
  const step = Math.max(Math.ceil((lastDay - firstDay) / 3.2), Math.ceil((x.at(-1) - x[0]) / 3.6), 1);
  const days = [0, 1, 2, 3].map(index => lastDay - index * step).filter(day => day >= firstDay);
  return days.map(day => [day - originDay, formatDay(day)]);
}

function drawAxes(svg, spec, xAxis, yAxis, xTicks) {
  const { left, right, top, bottom } = PLOT_AREA;
  const drawText = (text, attributes) => appendElement(svg, "text", { "text-anchor": "middle", ...attributes }, text);
  for (const tick of yAxis.ticks) {
    appendElement(svg, "path", { d: `M${left},${yAxis.toPixel(tick)}H${right}`, stroke: "#e6e9ec" });
    drawText(formatTick(tick), { x: left - 5, y: yAxis.toPixel(tick) + 4, "text-anchor": "end" });
  }
  for (const [tick, label] of xTicks) {
    appendElement(svg, "path", { d: `M${xAxis.toPixel(tick)},${bottom}v4`, stroke: "#8a939c" });
    drawText(label, { x: xAxis.toPixel(tick), y: bottom + 17, class: "x-tick" });
  }
  appendElement(svg, "path", { d: `M${left},${top}V${bottom}H${right}`, stroke: "#8a939c", fill: "none" });
  drawText(spec.x_label, { x: (left + right) / 2, y: bottom + 36 });
  drawText(spec.y_label, { transform: `translate(11,${(top + bottom) / 2}) rotate(-90)` });
}

// Returns the indices of each run of non-null values, so that missing values are drawn as gaps.
function findSegments(values) {
  const segments = [[]];
  values.forEach((value, index) => value === null ? segments.push([]) : segments.at(-1).push(index));
  return segments.filter(segment => segment.length);
}

function getPathAttributes(series, [values, upperValues], formatPoint) {
  const getPoints = (column, segment) => segment.map(index => formatPoint(index, column[index]));
  const makePath = formatSegment => findSegments(values).map(formatSegment).join("");
  if (series.kind === "band") {
    const getOutline = segment => [...getPoints(values, segment), ...getPoints(upperValues, segment).reverse()];
    return { d: makePath(segment => `M${getOutline(segment).join("L")}Z`), fill: series.color, opacity: 0.2 };
  }
  const separator = series.kind === "dots" ? "h0M" : "L";
  const formatStem = index => `M${formatPoint(index, 0)}L${formatPoint(index, values[index])}`;
  const d = makePath(segment =>
    series.kind === "stems" ? segment.map(formatStem).join("") : `M${getPoints(values, segment).join(separator)}h0`);
  const stroke = { d, fill: "none", stroke: series.color, "stroke-width": 2, "stroke-linecap": "round" };
  if (series.kind === "dots") return { ...stroke, "stroke-width": 3.5, opacity: 0.6 };
  return { ...stroke, "stroke-dasharray": series.kind === "dashes" ? "5 5" : "none" };
}

function drawMarker(svg, x, label) {
  const { left, right, top, bottom } = PLOT_AREA;
  const marker = appendElement(svg, "g", { class: "marker" });
  appendElement(marker, "path", { d: `M${x},${top - 3}V${bottom}`, stroke: "#1b1f23", "stroke-dasharray": "2 3" });
  appendElement(marker, "text", { x, y: top - 5, "text-anchor": x > (left + right) / 2 ? "end" : "start" }, label);
}

function drawChart(parent, spec, chart) {
  const figure = appendElement(parent, "figure");
  appendElement(figure, "h3", {}, spec.title);
  const legend = appendElement(figure, "div");
  const svg = appendElement(figure, "svg", { viewBox: "0 0 364 226", role: "img", "aria-label": spec.title });
  appendElement(figure, "figcaption", {}, spec.caption);

  const yValues = chart.values.flat(2).filter(value => value !== null);
  const xAxis = makeAxis(chart.x, PLOT_AREA.left, PLOT_AREA.right);
  const yAxis = makeAxis([...yValues, ...spec.y_includes], PLOT_AREA.bottom, PLOT_AREA.top, 0.06);
  const formatPoint = (index, y) => `${xAxis.toPixel(chart.x[index]).toFixed(2)},${yAxis.toPixel(y).toFixed(2)}`;
  const xTicks = chart.origin_day === null
    ? xAxis.ticks.map(tick => [tick, formatTick(tick)])
    : makeDateTicks(chart.x, chart.origin_day);
  drawAxes(svg, spec, xAxis, yAxis, xTicks);
  spec.series.forEach((series, index) => {
    const attributes = getPathAttributes(series, chart.values[index], formatPoint);
    appendElement(svg, "path", { "data-series": series.label, ...attributes });
    const item = appendElement(legend, "span", { class: "legend-item" });
    const style = `color:${series.color};opacity:${series.kind === "band" ? 0.3 : 1}`;
    appendElement(item, "i", { style }, LEGEND_SYMBOLS[series.kind]);
    item.append(series.label);
  });
  if (chart.x_marker) drawMarker(svg, xAxis.toPixel(chart.x_marker[0]), chart.x_marker[1]);
}
