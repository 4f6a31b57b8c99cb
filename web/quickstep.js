// The Quickstep sidebar panel. Text from the server reaches the page only as text nodes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const NODES = ["ApplyStableFastUnet", "ApplyStableFastControlNet", "ApplyStableFastVAE", "LoadAOTIBlocks"];
const REFRESH_MS = 2000;

function h(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat());
  return element;
}

const hint = (text) => h("p", { className: "quickstep-hint" }, text);
const milliseconds = (seconds) => `${(seconds * 1000).toFixed(seconds < 0.01 ? 2 : 0)} ms`;
const size = (bytes) => (bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(1)} GB`);
const toast = (severity, detail) => app.extensionManager.toast.add({ severity, summary: "Quickstep", detail, life: 8000 });
const confirm = (title, message) => app.extensionManager.dialog.confirm({ title, message });

async function ask(route, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await api.fetchApi(`/quickstep/${route}`, body === undefined ? { cache: "no-store" } : post);
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

function button(label, action) {
  const onclick = () => action().catch((error) => toast("error", error.message));
  return h("button", { type: "button", onclick }, label);
}

function chart(timings) {
  if (!timings.length) return [hint("Each kind of block is timed when it first runs. Queue a workflow to see it here.")];
  const longest = Math.max(...timings.flatMap((row) => [row.eager_seconds, row.compiled_seconds]));
  const bar = (kind, label, seconds) => {
    const fill = h("span", { className: `quickstep-bar ${kind}` });
    fill.style.width = `${(70 * seconds) / longest}%`;
    return h("div", { className: "quickstep-row", title: label }, fill, milliseconds(seconds));
  };
  const key = (kind, label) => h("span", {}, h("span", { className: `quickstep-bar ${kind}` }), label);
  const rows = timings.toSorted((a, b) => b.eager_seconds - a.eager_seconds).map((row) => {
    const gain = `${(row.eager_seconds / row.compiled_seconds).toFixed(2)}×`;
    const title = h("div", { className: "quickstep-row spread" }, h("span", {}, row.block), h("b", {}, gain));
    return h("div", { className: "quickstep-item" }, title,
      bar("eager", "Without Quickstep", row.eager_seconds), bar("compiled", "Compiled", row.compiled_seconds));
  });
  return [h("div", { className: "quickstep-key" }, key("eager", "Without Quickstep"), key("compiled", "Compiled")), ...rows];
}

function fallbacks(status) {
  const blocks = new Map();
  for (const { block, reason } of status.fallbacks) blocks.set(reason, [...(blocks.get(reason) ?? []), block]);
  const reasons = [...blocks].map(([reason, names]) => {
    const count = names.length === 1 ? "1 block" : `${names.length} blocks`;
    return h("details", { className: "quickstep-item" }, h("summary", {}, `${count}: ${reason}.`), hint(names.join(", ")));
  });
  const all = [...reasons, ...status.notes.map((note) => h("p", {}, note))];
  return all.length ? all : [hint("Nothing has had to run uncompiled.")];
}

class Panel {
  constructor(container) {
    this.shown = new Map();
    this.parts = Object.fromEntries(["totals", "speed", "fallbacks", "cache", "trusted", "grant"].map((name) => [name, h("div")]));
    const { totals, speed, cache, trusted, grant } = this.parts;
    const heading = (text) => h("h3", {}, text);
    this.root = h("div", { className: "quickstep-panel" },
      h("h2", {}, "Quickstep"), totals,
      heading("Time for one call"), speed,
      heading("Not compiled"), this.parts.fallbacks,
      heading("Cache"), cache,
      heading("Trusted repositories"), trusted, grant,
      heading("Reporting a problem"), button("Copy diagnostics", () => this.copyDiagnostics()));
    container.replaceChildren(this.root);
    this.refresh();
  }

  async refresh() {
    try {
      const status = await ask("status");
      const { builds, compiled_calls: compiled, eager_calls: eager } = status;
      const share = Math.floor((100 * compiled) / (compiled + eager));
      const text = compiled + eager ? `${share}% of block calls ran compiled since ComfyUI started.` : "No workflow has used it yet.";
      this.show("totals", text, () => [hint(text)]);
      this.show("speed", status.timings, chart);
      this.show("fallbacks", { fallbacks: status.fallbacks, notes: status.notes }, fallbacks);
      if (builds !== this.builds) this.showOverview(await ask("overview"));
      this.builds = builds;
    } catch (error) {
      this.show("totals", error.message, () => [hint(`ComfyUI did not answer: ${error.message}`)]);
    }
    setTimeout(() => this.root.isConnected && this.refresh(), REFRESH_MS);
  }

  // Redraws a part only when its data changes, which keeps open details and typed text.
  show(name, data, draw) {
    if (this.shown.get(name) === JSON.stringify(data)) return;
    this.shown.set(name, JSON.stringify(data));
    this.parts[name].replaceChildren(...draw(data));
  }

  showOverview({ cache, trusted, may_trust: mayTrust }) {
    const line = (text, ...controls) => h("div", { className: "quickstep-row spread" }, h("span", {}, text), controls);
    this.show("cache", cache, () => [
      line(`${cache.packages} builds, ${size(cache.bytes)} of ${size(cache.limit)}`, button("Clear", () => this.clearCache())),
    ]);
    this.show("trusted", trusted, () => trusted.length
      ? trusted.map((name) => line(name, mayTrust ? button("Remove", () => this.setTrust(name, false)) : []))
      : [hint("None. “Load AOTI Blocks” loads only from these.")]);
    this.show("grant", mayTrust, () => {
      if (!mayTrust) return [hint("Trust can be granted only on the machine that runs ComfyUI, with the command quickstep trust.")];
      const input = h("input", { placeholder: "owner/name", ariaLabel: "Repository to trust" });
      return [h("div", { className: "quickstep-row" }, input, button("Trust", () => this.grant(input)))];
    });
  }

  async clearCache() {
    if (await confirm("Clear Quickstep's cache?", "Each model will build its blocks again, which takes a few minutes.")) {
      this.showOverview(await ask("cache/clear", {}));
    }
  }

  async grant(input) {
    const name = input.value.trim();
    const warning = `${name} holds native code. Once loaded, it can do anything that you can do on this computer. ` +
      "Go on only if you trust its owner.";
    if (name && (await confirm("Trust this repository?", warning))) {
      await this.setTrust(name, true);
      input.value = "";
    }
  }

  async setTrust(name, trusted) {
    this.showOverview(await ask("trust", { name, trusted }));
  }

  async copyDiagnostics() {
    const text = JSON.stringify(await ask("diagnostics"), null, 2);
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text);
      toast("success", "The diagnostics are on the clipboard.");
    } else {  // a page that another machine serves over plain HTTP has no clipboard
      this.root.querySelector("textarea")?.remove();
      this.root.appendChild(h("textarea", { value: text, readOnly: true, rows: 8 })).select();
    }
  }
}

app.registerExtension({
  name: "quickstep",
  // ComfyUI would save a node's status text as one more of its values, where a later input would meet it.
  nodeCreated(node) {
    if (!NODES.includes(node.comfyClass)) return;
    const { onSerialize, widgets: { length } } = node;
    node.onSerialize = function (saved) {
      onSerialize?.call(this, saved);
      saved.widgets_values?.splice(length);
    };
  },
  setup() {
    document.head.append(h("link", { rel: "stylesheet", href: new URL("quickstep.css", import.meta.url) }));
    app.extensionManager.registerSidebarTab({
      id: "quickstep",
      icon: "pi pi-bolt",
      title: "Quickstep",
      tooltip: "Quickstep: speed, cache and trust",
      type: "custom",
      render: (container) => new Panel(container),
    });
  },
});
