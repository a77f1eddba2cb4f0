// Runs the chat box, which streams from /v1/chat/completions.

const TEMPERATURE = 0.7; // It applies unless the model's file has its own.

let turns = []; // Each is a question and its reply, the oldest first.
let answering = null; // This is the AbortController of the reply under way.

async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const {done, value} = await reader.read();
    if (done) throw new Error("the connection ended before the answer did");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(reply.status, event.error);
      yield event;
    }
  }
}

// Follows the end of the log, unless the reader has scrolled away from it.
function following(change) {
  const log = byId("messages");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

const isTooLong = (error) => error.code === "context_length_exceeded" || error.status === 413;

function explained(error) {
  if (!(error instanceof Refusal)) return "The connection to the server was lost.";
  if (error.status === 401) return "The server needs an API key. Enter it at the top, and send again.";
  if (error.status === 429) return "The server is busy. Send again in a moment.";
  const what = isTooLong(error) ? "Shorten this message and send it again." : "The server could not answer.";
  return `${what} ${error.message ? sentence(error.message) : `Its status was ${error.status}.`}`;
}

// Yields the answer's events. While the chat is too long, it asks again without the older half of `kept`.
async function* answerTo(question, kept, signal) {
  for (;;) {
    const request = {messages: [...kept.flat(), question], stream: true, stream_options: {include_usage: true}};
    request.temperature = lastSeen?.default_sampling?.temperature ?? TEMPERATURE;
    try {
      return yield* eventsOf(await call("v1/chat/completions", {method: "POST", body: JSON.stringify(request), signal}));
    } catch (error) {
      if (!isTooLong(error) || !kept.length) throw error;
      kept.splice(0, Math.ceil(kept.length / 2));
    }
  }
}

// Returns whether the question has become part of the conversation.
async function ask(text, signal) {
  const [log, earlier, kept, question] = [byId("messages"), turns, [...turns], {role: "user", content: text}];
  const [reasoning, answer, note] = ["reasoning", "assistant", "note"].map((name) => element("div", name));
  log.append(element("div", "user", text), reasoning, answer, note);
  log.scrollTop = log.scrollHeight;
  const [started, remarks] = [performance.now(), []];
  let hasFailed = false;
  try {
    for await (const {choices, usage} of answerTo(question, kept, signal)) {
      const delta = choices[0]?.delta ?? {};
      following(() => {
        if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
        if (delta.content) answer.append(delta.content);
      });
      if (choices[0]?.finish_reason === "length") {
        note.classList.add("warning");
        remarks.push("Cut off: the context is full");
      }
      const seconds = (performance.now() - started) / 1000;
      if (usage) remarks.push(`${counted(usage.completion_tokens, "token")} in ${seconds.toFixed(1)} s`);
    }
  } catch (error) {
    hasFailed = !signal.aborted;
    if (hasFailed) note.className = "error";
    remarks.push(hasFailed ? `${answer.textContent ? "Cut off. " : ""}${explained(error)}` : "Stopped");
  }
  // A question that failed costs the conversation nothing, not even the turns that made room for it.
  const isAnswered = !hasFailed && Boolean(answer.textContent);
  if (isAnswered) {
    const numLeftOut = earlier.length - kept.length;
    if (numLeftOut) remarks.push(`To make room, the oldest ${counted(2 * numLeftOut, "message")} were left out`);
    earlier.splice(0, numLeftOut);
    earlier.push([question, {role: "assistant", content: answer.textContent}]);
  }
  following(() => {
    if (!answer.textContent) answer.remove();
    note.append(remarks.join(" · "));
  });
  return isAnswered;
}

// Send keeps its place, so that the second click of a double click cannot land on Stop.
function showAnswering(controller) {
  answering = controller;
  byId("send").setAttribute("aria-disabled", Boolean(answering));
  byId("stop").hidden = !answering;
}

byId("chat-form").onsubmit = async (event) => {
  event.preventDefault();
  const [box, chat] = [byId("prompt"), turns];
  const text = box.value.trim();
  if (!text || answering) return;
  box.value = "";
  showAnswering(new AbortController());
  const isAnswered = await ask(text, answering.signal);
  // The question goes back, before whatever was typed meanwhile, unless the chat was cleared.
  if (!isAnswered && chat === turns) box.value = box.value ? `${text}\n${box.value}` : text;
  showAnswering(null);
};
byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("chat-form").requestSubmit();
};
// A failure can come between the two clicks, and put the question back for the second to send again.
byId("send").onclick = (event) => {
  if (event.detail > 1) event.preventDefault();
};
byId("stop").onclick = () => answering?.abort();
byId("clear").onclick = () => {
  answering?.abort();
  turns = [];
  byId("messages").replaceChildren();
};
