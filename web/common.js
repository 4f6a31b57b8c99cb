// What the panel and the commands share. Text from the server reaches the page only as text nodes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

export function h(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat());
  return element;
}

export const hint = (text) => h("p", { className: "quickstep-hint" }, text);
export const milliseconds = (seconds) => `${(seconds * 1000).toFixed(seconds < 0.01 ? 2 : 0)} ms`;
export const size = (bytes) => (bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(1)} GB`);
export const toast = (severity, detail) => app.extensionManager.toast.add({ severity, summary: "Quickstep", detail, life: 8000 });
export const confirm = (title, message) => app.extensionManager.dialog.confirm({ title, message });

export async function ask(route, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await api.fetchApi(`/quickstep/${route}`, body === undefined ? { cache: "no-store" } : post);
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

export function button(label, action) {
  const onclick = () => action().catch((error) => toast("error", error.message));
  return h("button", { type: "button", onclick }, label);
}
