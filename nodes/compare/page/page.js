// Draws a Compare result. Its texts reach the page only as text nodes.
const result = JSON.parse(document.getElementById("result").textContent);
const { contenders, outputs, setup, sources } = result;
const [plain, ours] = contenders;
const working = contenders.filter((each) => !each.error);
// Within ComfyUI the page has its theme, and can ask it to change the workflow.
const theme = new URLSearchParams(location.search).get("theme"), isInComfyUI = parent !== window && theme !== null;
if (theme) document.documentElement.dataset.theme = theme;
const tellComfyUI = (message) => parent.postMessage(message, location.origin);

function h(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat());
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat());
  return element;
}

const faint = (text) => h("p", { className: "faint" }, text);
const colour = (contender) => (contender === plain ? "plain" : contender === ours ? "ours" : "other");
const seconds = (value) => `${value >= 100 ? Math.round(value) : value.toFixed(value >= 10 ? 1 : 2)} s`;
const gigabytes = (bytes) => (bytes === null ? "" : `${(bytes / 1e9).toFixed(1)} GB`);
const percent = (share) => (share === null ? "" : share >= 1e-4 ? `${(100 * share).toFixed(2)}%` : share ? "under 0.01%" : "0");
const hasPlot = result.is_timed && working.length > 2 && working.every((each) => each.step_error !== null);
const numbered = (contender) => (hasPlot ? `${contenders.indexOf(contender) + 1}. ${contender.name}` : contender.name);

function bar(contender, value, longest, title = "") {
  const fill = h("span", { className: `fill ${colour(contender)}` });
  fill.style.width = `${(75 * value) / longest}%`;
  return h("td", { className: "bar", title }, fill, seconds(value));
}

function contenderTable() {
  const longest = Math.max(...working.map((each) => each.seconds));
  const timing = (each) => [
    bar(each, each.seconds, longest, `Each round: ${each.all_seconds.map(seconds).join(", ")}`),
    h("td", {}, each === plain ? "" : each.differs_clearly ? `${each.speedup.toFixed(2)}×` : "no clear gap"),
  ];
  const apply = (each) => h("button", { ariaLabel: `Apply ${each.name}`, onclick: () => tellComfyUI({ apply: each.name }) }, "Apply");
  const figures = (each) => [
    ...(result.is_timed ? timing(each) : []),
    ...[gigabytes(each.peak_bytes), percent(each.distance), percent(each.step_error)].map((text) => h("td", {}, text)),
    h("td", {}, isInComfyUI && each !== plain ? apply(each) : []),
  ];
  const titles = ["", ...(result.is_timed ? ["Time of a job", "Speed"] : []), "Peak memory", "Distance", "Step error", ""];
  return h("table", { className: "contenders" },
    h("tr", {}, titles.map((title) => h("th", { className: title === "Time of a job" ? "bar" : "" }, title))),
    contenders.map((each) => h("tr", {}, h("td", {}, numbered(each)),
      each.error ? h("td", { className: "error faint", colSpan: titles.length - 1 }, each.error) : figures(each))));
}

function nodeTables() {
  const all = working.flatMap((each) => each.nodes), longest = Math.max(...all.map((node) => node.seconds));
  const titles = new Map(all.filter((node) => node.seconds > longest / 200).map((node) => [node.id, node.title]));
  const row = (each, node) => (node ? h("tr", {}, h("td", { className: "faint" }, each.name), bar(each, node.seconds, longest)) : []);
  return [...titles].flatMap(([id, title]) => [
    h("h3", {}, title),
    h("table", { className: "nodes" }, working.flatMap((each) => row(each, each.nodes.find((node) => node.id === id)))),
  ]);
}

function plot() {
  const [width, height, left, bottom, margin] = [720, 260, 64, 40, 16];
  const mostSeconds = 1.1 * Math.max(...working.map((each) => each.seconds));
  const mostError = 1.1 * Math.max(0.001, ...working.map((each) => each.step_error));
  const x = (value) => left + ((width - left - margin) * value) / mostSeconds;
  const y = (value) => height - bottom - ((height - bottom - margin) * value) / mostError;
  const grid = [0, 0.25, 0.5, 0.75, 1].flatMap((share) => [
    svg("line", { x1: left, x2: x(mostSeconds), y1: y(share * mostError), y2: y(share * mostError) }),
    svg("text", { x: left - 8, y: y(share * mostError) + 4, "text-anchor": "end" }, percent(share * mostError)),
    svg("text", { x: x(share * mostSeconds), y: height - bottom + 24, "text-anchor": share === 1 ? "end" : "middle" }, seconds(share * mostSeconds)),
  ]);
  const points = working.map((each) => svg("g", { class: colour(each), transform: `translate(${x(each.seconds)} ${y(each.step_error)})` },
    svg("title", {}, each.name), svg("circle", { r: 9 }),
    svg("text", { class: "number", y: 4, "text-anchor": "middle" }, String(contenders.indexOf(each) + 1))));
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Step error against seconds" }, grid, points);
}

const figure = (caption, ...content) => h("figure", {}, ...content, h("figcaption", {}, caption));

function slider(below, above, label) {
  const box = h("div", { className: "slider" }), move = (value) => box.style.setProperty("--cut", `${value}%`);
  above.className = "above";
  box.append(below, above, h("input", { type: "range", value: 50, ariaLabel: label, oninput: ({ target }) => move(target.value) }));
  move(50);
  return box;
}

// The first video has the controls, and the others follow it.
function playTogether([leader, ...others]) {
  leader.controls = true;
  const follow = () => others.forEach((video) => {
    if (Math.abs(video.currentTime - leader.currentTime) > (leader.paused ? 0 : 0.05)) video.currentTime = leader.currentTime;
    if (leader.paused) video.pause();
    else video.play().catch(() => {});  // a pause may overtake it
  });
  for (const event of ["play", "pause", "seeked", "timeupdate"]) leader.addEventListener(event, follow);
}

function outputViews(output, index, chosen, isLarge) {
  const reference = plain.media[index], media = chosen.media[index];
  if (output.kind === "numbers") return [faint("A latent can't be shown. It counts in the distance.")];
  if (output.kind === "audio") {
    const player = (each) => figure(each.name, h("audio", { src: sources[each.media[index].files[0]], controls: true }));
    return [h("div", { className: "views large" }, player(plain), player(chosen))];
  }
  const show = (name) => (output.kind === "video"
    ? h("video", { src: sources[name], muted: true, loop: true, playsInline: true, preload: "auto" })
    : h("img", { src: sources[name], alt: "" }));
  const largest = media.largest_levels < 1 ? "No pixel differs by one level of 255" : `At most ${Math.round(media.largest_levels)} levels of 255`;
  return reference.files.slice(0, media.files.length).map((file, number) => {
    const views = h("div", { className: isLarge ? "views large" : "views" },
      figure(plain.name, show(file)), figure(chosen.name, show(media.files[number])),
      figure("Drag to wipe from one to the other", slider(show(file), show(media.files[number]), "Wipe between the two")),
      media.differences ? figure(`Their difference, ${media.gain}× as bright. ${largest}.`, show(media.differences[number])) : []);
    if (output.kind === "video") playTogether([...views.querySelectorAll("video")]);
    return views;
  });
}

function outputSection() {
  const body = h("div"), rivals = working.slice(1), large = h("input", { type: "checkbox", onchange: draw });
  const choice = h("select", { ariaLabel: "Contender to show", onchange: draw }, rivals.map((each) => h("option", {}, each.name)));
  function draw() {
    body.replaceChildren(...outputs.flatMap((output, index) =>
      [h("h3", {}, `${output.title} (${output.size})`), ...outputViews(output, index, rivals[choice.selectedIndex], large.checked)]));
  }
  draw();
  return [h("div", { className: "row" }, rivals.length > 1 ? ["Plain ComfyUI beside", choice] : [], h("label", {}, large, " Larger")), body];
}

function copyButton() {
  const button = h("button", {}, "Copy result");
  // A page that another machine serves over plain HTTP has no clipboard, so there the text is shown instead.
  const show = () => button.parentNode.after(h("textarea", { value: result.markdown, readOnly: true }));
  button.onclick = () => (navigator.clipboard?.writeText(result.markdown) ?? Promise.reject()).then(() => { button.textContent = "Copied"; }, show);
  return button;
}

const work = [setup.family, setup.weights, setup.size, setup.steps ? `${setup.steps} step${setup.steps > 1 ? "s" : ""}` : ""].filter(Boolean).join(", ");
const memory = setup.is_gpu ? "Peak memory is that of the whole card, which ComfyUI fills with weights where it can." : "Peak memory is that of ComfyUI's process.";
const mayTryMore = isInComfyUI && contenders.length === 2 && result.places.length > 0;
document.querySelector("main").append(
  h("h1", {}, result.headline),
  faint(`${work}. ${setup.device}. Quickstep ${setup.quickstep}, ComfyUI ${setup.comfyui}, torch ${setup.torch}.`),
  h("div", { className: "row" }, copyButton(), mayTryMore ? h("button", { onclick: () => tellComfyUI({ faster: true }) }, "Try faster settings") : []),
  contenderTable(),
  faint("Distance is how far the result is from plain ComfyUI's. A small change can lead to another, equally good picture, " +
    `so the step error says more: it is the mean error of one step. ${memory}` +
    (result.is_timed ? ` Times are medians of ${result.rounds} rounds, as for a job with a new seed.` : "")),
  ...[...(plain.distance > 0 ? [`Plain ComfyUI itself differs from run to run, by ${percent(plain.distance)}.`] : []), ...result.notes, ...ours.lines].map(faint),
  h("h2", {}, "Results"), ...outputSection(),
  ...(hasPlot ? [h("h2", {}, "Error against time"), faint("Further left is faster, and lower is closer to plain ComfyUI."), plot()] : []),
  ...(result.is_timed ? [h("h2", {}, "Each node"), ...nodeTables()] : []),
);
