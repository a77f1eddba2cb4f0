// Polls /v1/cluster to keep the drawing current, and asks for a key when the server does.

const POLL_MILLISECONDS = 500;
const LOCKED_POLL_MILLISECONDS = 3000; // Each refused poll counts among the server's errors.
const TIMEOUT_MILLISECONDS = 5000;

let lastSeen = null; // the latest reply of /v1/cluster
let pollNow = () => {};

function announce(phase, problem, {stale}) {
  // Screen readers speak these at each write.
  for (const [id, text] of [["phase", phase], ["problem", problem ?? ""]]) {
    if (byId(id).textContent !== text) byId(id).textContent = text;
  }
  byId("phase").classList.toggle("good", phase === "Serving");
  byId("problem").hidden = !problem;
  byId("cluster").classList.toggle("stale", stale);
}

function phaseOf({phase}) {
  // The API calls a coordinator idle until its first plan serves.
  return phase === "Idle" ? "Starting" : phase === "HandedOver" ? "Handed over" : phase;
}

// Returns how long to wait before the next poll.
async function poll() {
  const key = apiKey;
  try {
    lastSeen = await (await call("v1/cluster", {signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS)})).json();
    const problem = lastSeen.problem ?? lastSeen.upgrade?.problem;
    draw(lastSeen);
    announce(phaseOf(lastSeen), problem && sentence(problem.message), {stale: false});
    byId("key-form").hidden = true;
  } catch (error) {
    if (key !== apiKey) return 0; // It was asked with a key that has since been replaced.
    if (error.status === 401) {
      announce("Locked", key ? "That key was refused." : "This server needs an API key.", {stale: true});
      byId("key-form").hidden = false;
      return LOCKED_POLL_MILLISECONDS;
    }
    const why = error instanceof Refusal && error.message;
    announce("Unreachable", why ? sentence(why) : "The coordinator does not answer.", {stale: true});
  }
  return POLL_MILLISECONDS;
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  [apiKey, byId("key").value] = [byId("key").value.trim(), ""];
  pollNow();
};

(async () => {
  for (;;) {
    const milliseconds = await poll();
    await new Promise((resolve) => setTimeout((pollNow = resolve), milliseconds));
  }
})();
