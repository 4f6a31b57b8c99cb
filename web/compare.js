// Compare in the panel: start a job, show its progress, and open its result.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { ask, button, confirm, h, hint, rootGraph, toast } from "./common.js";
import { applyContender } from "./workflow.js";

const POLL_MS = 1000, STORED = "Quickstep.compare";

export class Compare {
  constructor() {
    this.bar = h("progress", { max: 1, ariaLabel: "Progress of Compare" });
    this.text = h("p");
    this.peer = h("input", { type: "checkbox" });
    this.buttons = {
      start: button("Compare", () => this.start(false)),
      faster: button("Try faster settings", () => this.start(true)),
      cancel: button("Cancel", () => ask(`compare/${this.job.id}/cancel`, {})),
      open: button("Show result", async () => this.open()),
    };
    this.options = h("label", { className: "quickstep-row quickstep-hint" }, this.peer, "Also try TorchCompileModel, which compiles for minutes");
    this.root = h("div", { className: "quickstep-compare" },
      hint("Times this workflow with and without Quickstep, and shows both results."),
      h("div", { className: "quickstep-row wrap" }, Object.values(this.buttons)), this.options, this.bar, this.text);
    addEventListener("message", (event) => this.onMessage(event));
    // The job goes on through a reload of the page.
    this.job = JSON.parse(sessionStorage.getItem(STORED) ?? "null");
    this.show({ progress: null });
    if (this.job) this.follow(false);
  }

  async start(faster) {
    if (this.isStarting || this.state.progress) return;
    this.isStarting = true;
    try {
      const { output: prompt, workflow } = await app.graphToPrompt(), graph = rootGraph().id;
      const request = { prompt, workflow, faster, torch_compile: this.peer.checked };
      if (!await confirm(faster ? "Try faster settings?" : "Compare this workflow?", (await ask("compare/plan", request)).text)) return;
      this.job = { id: (await ask("compare", request)).id, graph };
      sessionStorage.setItem(STORED, JSON.stringify(this.job));
      this.show({ progress: { share: 0, text: "Waiting in the queue" } });
      this.follow(true);
    } catch (error) {
      this.show({ ...this.state, error: error.message });
    } finally {
      this.isStarting = false;
    }
  }

  async follow(opensResult) {
    try {
      this.show(await ask(`compare/${this.job.id}`));
    } catch (error) {  // a network error may pass, but the server's own answer stands
      if (!(error instanceof TypeError)) return this.show({ progress: null, error: this.state.progress && error.message });
    }
    if (this.state.progress) setTimeout(() => this.follow(true), POLL_MS);
    else if (this.state.result && opensResult) this.open();
  }

  show(state) {
    const { progress, result, error } = this.state = state, { start, faster, cancel, open } = this.buttons;
    start.hidden = faster.hidden = this.options.hidden = Boolean(progress);
    cancel.hidden = this.bar.hidden = !progress;
    open.hidden = !result;
    this.bar.value = progress?.share ?? 0;
    this.text.textContent = error || progress?.text || result?.headline || (state.state === "cancelled" ? "Compare was cancelled." : "");
  }

  open() {
    const page = api.apiURL(`/quickstep/compare/${this.job.id}/page`);
    const theme = document.body.classList.contains("dark-theme") || document.documentElement.classList.contains("dark-theme") ? "dark" : "light";
    this.dialog?.close();
    this.frame = h("iframe", { src: `${page}?theme=${theme}`, title: "Compare's result", allow: "clipboard-write" });
    const dialog = this.dialog = h("dialog", { className: "quickstep-panel quickstep-result", onclose: () => dialog.remove() },
      h("div", { className: "quickstep-row spread" }, h("h2", {}, "Compare"), h("div", { className: "quickstep-row" },
        h("a", { href: `${page}?download`, download: "" }, "Save as one file"), button("Close", async () => dialog.close()))),
      this.frame);
    document.body.append(dialog);
    dialog.showModal();
  }

  // The result's page asks for these.
  onMessage({ source, data }) {
    if (!source || source !== this.frame?.contentWindow || !this.dialog.open) return;
    this.dialog.close();
    if (rootGraph().id !== this.job.graph) return toast("warn", "That result is of another workflow. Open that one first.");
    if (data.faster) return this.start(true);
    const { contenders, places } = this.state.result;
    applyContender(contenders.find((each) => each.name === data.apply), places).catch((error) => toast("error", error.message));
  }
}
