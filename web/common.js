// What the panel, the labels and the command share. Text from the server reaches the page only as text nodes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

// Our nodes, and what each speeds up.
export const NODES = { ApplyStableFastUnet: "model", ApplyStableFastControlNet: "ControlNet", ApplyStableFastVAE: "VAE", LoadAOTIBlocks: "model" };

export const rootGraph = () => app.rootGraph ?? app.graph;
export const activeTab = () => app.extensionManager.workflow.activeWorkflow;

export function h(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat());
  return element;
}

export const hint = (text) => h("p", { className: "quickstep-hint" }, text);
export const counted = (number, thing) => `${number} ${thing}${number === 1 ? "" : "s"}`;
export const milliseconds = (seconds) => `${(seconds * 1000).toFixed(seconds < 0.01 ? 2 : 0)} ms`;
export const size = (bytes) => (bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(1)} GB`);
export const toast = (severity, detail) => app.extensionManager.toast.add({ severity, summary: "Quickstep", detail, life: 8000 });
export const confirm = (title, message) => app.extensionManager.dialog.confirm({ title, message });
export const prompt = (title, message) => app.extensionManager.dialog.prompt({ title, message });

export async function ask(route, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await api.fetchApi(`/quickstep/${route}`, body === undefined ? { cache: "no-store" } : post);
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

// The second click of a double-click does nothing. It could meet another button, where the first has just been.
export function button(label, action) {
  const onclick = (event) => event.detail < 2 && action().catch((error) => toast("error", error.message));
  return h("button", { type: "button", onclick }, label);
}

export async function copy(text, subject) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {  // a page that another machine serves over plain HTTP has only the old way
    const area = document.body.appendChild(h("textarea", { value: text }));
    area.select();
    const isCopied = document.execCommand("copy");
    area.remove();
    if (!isCopied) throw new Error("The browser did not allow copying. Click again.");
  }
  toast("success", `${subject} on the clipboard.`);
}
