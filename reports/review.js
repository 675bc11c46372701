// Draws the tracks and the masks of review.html, and keeps them in step with the video.
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const video = document.querySelector("video");
const PREDICTION_COLOR = "#0072b2";
const TARGET_COLOR = "#1d2530";
const TICK_STEPS_S = [1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400];

function appendElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function appendSvgElement(parent, tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return parent.appendChild(element);
}

function appendSwatch(parent, name, color) {
  appendElement(parent, "span", { className: "swatch" }).style.background = color;
  parent.append(name);
}

function formatTime(seconds) {
  const rounded = Math.round(seconds);
  return `${Math.floor(rounded / 60)}:${String(rounded % 60).padStart(2, "0")}`;
}

function formatTrackValue(track, second) {
  const getValue = (values) => values[Math.min(second, values.length - 1)];
  if (track.classes) return track.classes[getValue(track.values)] ?? "unlabelled";
  const format = (values) =>
    track.unit === "min" ? formatTime(60 * getValue(values)) : getValue(values)?.toFixed(2);
  const interval = track.bounds.length ? ` (${track.bounds.map(format).join(" to ")})` : "";
  return format(track.values) + interval + (track.target ? `, true\u00a0${format(track.target)}` : "");
}

function drawBand(svg, { values, colors }) {
  let start = 0;
  values.forEach((value, second) => {
    if (value === values[second + 1]) return;
    const fill = colors[value] ?? "none";
    appendSvgElement(svg, "rect", { x: start, width: second + 1 - start, height: 100, fill });
    start = second + 1;
  });
}

function drawCurve(svg, { values, target, bounds, minimum, maximum }) {
  const toY = (value) => (96 - (92 * (value - minimum)) / (maximum - minimum)).toFixed(1);
  const toPoints = (curve) => curve.map((value, second) => `${second + 0.5} ${toY(value)}`);
  if (bounds.length) {
    const d = `M${[...toPoints(bounds[0]), ...toPoints(bounds[1]).reverse()].join(" ")}Z`;
    appendSvgElement(svg, "path", { d, fill: PREDICTION_COLOR, opacity: 0.2 });
  }
  for (const [curve, stroke] of [[target, TARGET_COLOR], [values, PREDICTION_COLOR]]) {
    if (curve) appendSvgElement(svg, "path", { d: `M${toPoints(curve).join(" ")}`, fill: "none", stroke });
  }
}

function appendTrack(parent, track) {
  const row = appendElement(parent, "div", { className: "track" });
  const isTall = track.name === track.group;
  appendElement(row, "span", { textContent: isTall ? "" : track.name });
  const plot = appendElement(row, "div", { className: isTall ? "plot tall" : "plot" });
  const viewBox = `0 0 ${data.duration_s} 100`;
  const svg = appendSvgElement(plot, "svg", { viewBox, preserveAspectRatio: "none" });
  (track.classes ? drawBand : drawCurve)(svg, track);
  if (isTall) appendElement(plot, "span", { textContent: `0 to ${track.maximum.toPrecision(3)} ${track.unit}` });
  plot.addEventListener("click", ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    video.currentTime = ((clientX - left) / width) * data.duration_s;
  });
  track.output = appendElement(row, "output", { ariaLive: "off" });
}

function appendTimeAxis(parent) {
  const row = appendElement(parent, "div", { className: "track" });
  const axis = appendElement(row, "div", { className: "axis" });
  const step = TICK_STEPS_S.find((candidate) => data.duration_s / candidate <= 7) ?? data.duration_s;
  for (let second = 0; second < 0.92 * data.duration_s; second += step) {
    const tick = appendElement(axis, "span", { textContent: formatTime(second) });
    tick.style.left = `${(100 * second) / data.duration_s}%`;
  }
}

for (const [group, tracks] of Map.groupBy(data.tracks, (track) => track.group)) {
  const section = appendElement(getElement("tracks"), "section");
  appendElement(section, "h2", { textContent: group });
  for (const track of tracks) appendTrack(section, track);
  appendTimeAxis(section);
  const legend = appendElement(section, "div", { className: "legend" });
  const { classes = [], colors } = tracks[0];
  classes.forEach((name, index) => appendSwatch(appendElement(legend, "span"), name, colors[index]));
}

const contours = data.structures.map(({ name, color }) => {
  const path = appendSvgElement(getElement("overlay"), "path", { fill: color, stroke: color });
  const label = appendElement(getElement("structures"), "label");
  const checkbox = appendElement(label, "input", { type: "checkbox", checked: true });
  checkbox.addEventListener("change", () => (path.style.display = checkbox.checked ? "" : "none"));
  appendSwatch(label, name, color);
  return path;
});

function showCurrentTime() {
  const time = video.currentTime;
  getElement("tracks").style.setProperty("--position", `${(100 * time) / data.duration_s}%`);
  for (const track of data.tracks) track.output.value = formatTrackValue(track, Math.floor(time));
  const frame = data.mask_frames.findLast(([frameTime]) => frameTime <= time + 0.001);
  contours.forEach((path, index) => path.setAttribute("d", frame?.[1][index] ?? ""));
}

function showEachFrame() {
  showCurrentTime();
  video.requestVideoFrameCallback(showEachFrame);
}

const tracksWithErrors = data.tracks.filter((track) => track.error_starts_s.length);
getElement("navigation").hidden = !tracksWithErrors.length;
for (const { group, name, classes, error_starts_s } of tracksWithErrors) {
  getElement("error-source").add(new Option(`${classes ? group : name} (${error_starts_s.length})`));
}

function seekToError(isForward) {
  const starts = tracksWithErrors[getElement("error-source").selectedIndex]?.error_starts_s ?? [];
  const second = Math.floor(video.currentTime);
  const start = isForward ? starts.find((s) => s > second) : starts.findLast((s) => s < second);
  // After the last error comes the first.
  if (starts.length) video.currentTime = (start ?? starts.at(isForward ? 0 : -1)) + 0.001;
}

const KEY_ACTIONS = {
  n: () => seekToError(true),
  p: () => seekToError(false),
  " ": () => (video.paused ? video.play() : video.pause()),
  arrowleft: () => (video.currentTime -= 1),
  arrowright: () => (video.currentTime += 1),
};
getElement("next-error").addEventListener("click", KEY_ACTIONS.n);
getElement("previous-error").addEventListener("click", KEY_ACTIONS.p);
document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  // A focused control handles the space bar and the arrow keys itself.
  const isControlKey = event.target !== document.body && !["n", "p"].includes(key);
  if (!Object.hasOwn(KEY_ACTIONS, key) || isControlKey) return;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  KEY_ACTIONS[key]();
});

function showVideoState() {
  getElement("video-error").hidden = !video.error;
  const aspectRatio = video.videoWidth / video.videoHeight;
  if (aspectRatio) getElement("screen").style.setProperty("--aspect-ratio", aspectRatio);
}

for (const type of ["loadedmetadata", "error"]) video.addEventListener(type, showVideoState);
for (const type of ["seeking", "timeupdate"]) video.addEventListener(type, showCurrentTime);
showVideoState();
showEachFrame();
