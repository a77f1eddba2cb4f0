// Keeps the drawing current, and asks for a key when the server does.

const LOOK_MILLISECONDS = 500;
const LOCKED_LOOK_MILLISECONDS = 3000; // each of these counts among the server's errors
const PATIENCE_MILLISECONDS = 5000;

let lastSeen = null; // the latest reply of /v1/cluster
let lookNow = () => {};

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

// Returns how long to wait before the next look.
async function look() {
  const key = apiKey;
  try {
    lastSeen = await (await call("v1/cluster", {signal: AbortSignal.timeout(PATIENCE_MILLISECONDS)})).json();
    const problem = lastSeen.problem ?? lastSeen.upgrade?.problem;
    draw(lastSeen);
    announce(phaseOf(lastSeen), problem && sentence(problem.message), {stale: false});
    byId("key-form").hidden = true;
  } catch (error) {
    if (key !== apiKey) return 0; // It was asked with a key that has since been replaced.
    if (error.status === 401) {
      announce("Locked", key ? "That key was refused." : "This server needs an API key.", {stale: true});
      byId("key-form").hidden = false;
      return LOCKED_LOOK_MILLISECONDS;
    }
    const why = error instanceof Refusal && error.message;
    announce("Unreachable", why ? sentence(why) : "The coordinator does not answer.", {stale: true});
  }
  return LOOK_MILLISECONDS;
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  [apiKey, byId("key").value] = [byId("key").value.trim(), ""];
  lookNow();
};

(async () => {
  for (;;) {
    const milliseconds = await look();
    await new Promise((resolve) => setTimeout((lookNow = resolve), milliseconds));
  }
})();
