// The scripts are joined into one module. Whatever the server says enters the page as a text node.

const byId = (id) => document.getElementById(id);
let apiKey = ""; // It is kept only in memory, so that it ends with the tab.

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

class Refusal extends Error {
  // `error` is the API's, if the reply had one. A proxy's own replies do not.
  constructor(status, error) {
    super(typeof error?.message === "string" ? error.message : "");
    [this.status, this.code] = [status, error?.code];
  }
}

// The server's messages are phrases. They may begin with a name, whose case must stay.
const sentence = (phrase) => phrase.replace(/^[a-z]+(?= )/, (word) => word[0].toUpperCase() + word.slice(1)).replace(/[^.]$/, "$&.");

// Paths are relative, so the page also works under a gateway's prefix.
async function call(path, options) {
  // A header is bytes, and the server reads a key as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(apiKey));
  const headers = {"Content-Type": "application/json", ...(apiKey && {Authorization: `Bearer ${bytes}`})};
  const reply = await fetch(path, {...options, headers, cache: "no-store"});
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  throw new Refusal(reply.status, body?.error);
}
