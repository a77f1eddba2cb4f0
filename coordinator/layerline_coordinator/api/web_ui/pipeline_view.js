// Draws one reply of /v1/cluster: the pipeline's stages as arcs of a circle, its shards and its figures.

const RADIUS = 98;
const TONES = 6;
const MIN_LABELLED_TURN = 0.05;

const layerCount = ({layers}) => (layers ? layers.end - layers.start : 0);
const layerRange = ({layers: {start, end}}) => (end - start > 1 ? `${start}–${end - 1}` : `${start}`);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const pointAt = (turn, radius) => [Math.sin, (a) => -Math.cos(a)].map((f) => radius * f(2 * Math.PI * turn));

function size(bytes) {
  return bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// This node is kept between drawings, or its animation would start again with each.
const flow = shape("circle", {class: "flow", r: RADIUS - 29, pathLength: 36});

let drawn = {epoch: null, stages: []};

// Returns a stage's mean step time since the last poll, or the earlier one if it has run no step since.
function stepSeconds(timing, earlier) {
  if (!timing) return 0;
  const {steps, busy_seconds} = earlier?.timing ?? {steps: 0, busy_seconds: 0};
  return timing.steps > steps ? (timing.busy_seconds - busy_seconds) / (timing.steps - steps) : earlier?.seconds;
}

function stagesOf(cluster) {
  const [stages, earlier] = [[], cluster.epoch === drawn.epoch ? drawn.stages : []];
  for (const shard of cluster.shards.filter(layerCount)) {
    const {layers, timing, name} = shard;
    const seconds = stepSeconds(timing, earlier.find((stage) => stage.ranks[0].name === name));
    if (!shard.rank) stages.push({layers, timing, seconds, ranks: []});
    stages.at(-1).ranks.push(shard);
  }
  drawn = {epoch: cluster.epoch, stages};
  return stages;
}

// Replaces only the children that changed, so that a selection or a tooltip on the others stays.
function update(parent, children) {
  if (parent.children.length !== children.length) return parent.replaceChildren(...children);
  children.forEach((child, index) => child.isEqualNode(parent.children[index]) || parent.children[index].replaceWith(child));
}

function conditionOf(shard, cluster) {
  if (shard.lost) return "Lost";
  if (!shard.state) return {Asleep: "Asleep", HandedOver: "Unknown"}[cluster.phase] ?? "Starting";
  const {phase, stopping, progress} = shard.state;
  if (phase === "Loading" && progress.total) return `Loading ${Math.floor(100 * progress.done / progress.total)}%`;
  return stopping ? "Stopping" : phase;
}

function toneOf(shards, stageIndex) {
  if (shards.some((shard) => shard.lost)) return "lost";
  return stageIndex < 0 || !shards[0].state ? "idle" : `tone-${stageIndex % TONES}`;
}

function drawPipeline(cluster, stages) {
  const total = stages.at(-1)?.layers.end ?? 0;
  const parts = stages.flatMap((stage, index) => {
    const [start, end] = [stage.layers.start / total, stage.layers.end / total];
    const gap = Math.min(0.004, (end - start) / 4);
    const arc = (turn) => `A ${RADIUS} ${RADIUS} 0 0 1 ${pointAt(turn, RADIUS)}`;
    const d = `M ${pointAt(start + gap, RADIUS)} ${arc((start + end) / 2)} ${arc(end - gap)}`;
    const title = shape("title", {}, `${stage.ranks.map((shard) => shard.name).join(" + ")}: ${layerRange(stage)}`);
    const path = shape("path", {d, class: toneOf(stage.ranks, index)}, title);
    const [x, y] = pointAt((start + end) / 2, RADIUS + 33);
    const label = shape("text", {x: 1.11 * x, y, class: "range"}, layerRange(stage));
    return end - start < MIN_LABELLED_TURN ? [path] : [path, label];
  });
  const diagram = byId("pipeline");
  if (!flow.isConnected) diagram.append(flow, shape("g", {}));
  diagram.classList.toggle("busy", cluster.phase === "Serving" && cluster.requests > 0);
  update(diagram.lastChild, [
    ...parts,
    shape("text", {y: -12, class: "large"}, total || "–"),
    shape("text", {y: 16, class: "caption"}, total ? `layers, ${counted(stages.length, "stage")}` : "no plan yet"),
  ]);
}

function memoryCell({state}) {
  if (!state) return element("td", "");
  const used = state.memory.process + state.memory.held;
  const filled = element("div", "");
  filled.style.width = `${Math.ceil(100 * used / state.memory.limit)}%`;
  return element("td", "", `${size(used)} of ${size(state.memory.limit)}`, element("div", "bar", filled));
}

function drawShards(cluster, stages, slowest) {
  update(byId("shards"), cluster.shards.map((shard) => {
    const index = stages.findIndex((stage) => stage.ranks.includes(shard));
    const seconds = stages[index]?.seconds;
    return element(
      "tr",
      toneOf([shard], index),
      element("td", "", shard.name),
      element("td", "", shard.layers ? layerRange(shard) : "none"),
      memoryCell(shard),
      element("td", slowest?.ranks.includes(shard) ? "slowest" : "", seconds ? `${(1000 * seconds).toFixed(1)} ms` : ""),
      element("td", "", conditionOf(shard, cluster)),
    );
  }));
}

function drawFigures(cluster, slowest) {
  const used = 1 - cluster.free_cache_tokens / cluster.cache_tokens;
  const figures = cluster.model ? {
    "Requests": cluster.requests,
    "KV pool": cluster.cache_tokens ? `${Math.round(100 * used)}% of ${cluster.cache_tokens.toLocaleString("en")}` : "none",
    "Context": counted(cluster.context, "token"),
    "Slowest stage": slowest?.ranks.map((shard) => shard.name).join(" + ") ?? "–",
    "Recoveries": cluster.counters.recoveries,
    "Moves": cluster.counters.moves,
    ...(cluster.upgrade && {"Upgrade": cluster.upgrade.step}),
  } : {};
  const pairs = Object.entries(figures).map(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
  update(byId("figures"), pairs.flat());
}

function draw(cluster) {
  const stages = stagesOf(cluster);
  const [slowest] = stages.filter((stage) => stage.seconds).sort((a, b) => b.seconds - a.seconds);
  byId("model").textContent = cluster.model?.name ?? "";
  document.title = cluster.model ? `${cluster.model.name} · layerline` : "layerline";
  drawPipeline(cluster, stages);
  drawShards(cluster, stages, stages.length > 1 ? slowest : undefined);
  drawFigures(cluster, slowest);
}
