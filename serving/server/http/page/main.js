// One card per picture, the queue of requests, and the page's controls.

// Browsers open six connections to a host, and the probe needs one of them.
const REQUESTS_AT_ONCE = 3;
const MOST_PICTURES = 50;

const queue = [];
let running = 0;
let cleared = new AbortController();

function enqueue(job) {
  if (job) queue.push(job);
  while (running < REQUESTS_AT_ONCE && queue.length) {
    running++;
    queue.shift()().finally(() => {
      running--;
      enqueue();
    });
  }
}

async function predict(file, signals) {
  // A folder, or a file that has gone, would fail in `fetch` just as a stopped server does.
  const body = await file.arrayBuffer().catch(() => {
    throw new Error("The browser cannot read this file. If it is a folder, choose the pictures inside it.");
  });
  const started = performance.now();
  const response = await request("predict", { body, signals });
  const time = `${Math.round(performance.now() - started)} ms`;
  if (!response.ok) throw new Error(await reasonOf(response));
  const view = await answerView(response.blob, file).catch(() => {
    throw new Error("The answer is not JSON. If a proxy wants you to sign in, reload this page.");
  });
  return { view, time };
}

function card(file, isFirst) {
  const status = element("span.note");
  const heading = element("div.heading", element("h3", file.name), status);
  const article = element("article.panel");

  function show(text, content) {
    status.textContent = text;
    article.ariaBusy = String(!content);
    article.replaceChildren(heading, content ?? element("p.note", "Waiting for the server…"));
  }

  function send() {
    const signals = [silence.signal, cleared.signal];
    show("");
    enqueue(async () => {
      try {
        const { view, time } = await predict(file, signals);
        show(time, view);
      } catch (error) {
        const message = Object.assign(element("p.error", error.message), { role: "alert" });
        show("", element("div.failure", message, Object.assign(element("button", "Try again"), { onclick: send })));
      }
      if (isFirst && article === $("cards").firstChild) article.scrollIntoView({ block: "nearest" });
      probe();
    });
  }

  send();
  return article;
}

function take(files) {
  if (!files.length || $("main").hidden) return;
  $("results").hidden = false;
  $("left-out").hidden = files.length <= MOST_PICTURES;
  $("left-out").textContent = `Only the first ${MOST_PICTURES} of the ${files.length} files were sent. ` +
    "For a whole folder, use torchcrate predict.";
  $("cards").prepend(...[...files].slice(0, MOST_PICTURES).map((file, index) => card(file, index === 0)));
  $("cards").firstChild.scrollIntoView({ block: "nearest" });
  probe();
}

function showCurl(needsToken) {
  const address = `'${`${ROOT}predict`.replaceAll("'", "'\\''")}'`;
  const header = needsToken ? ["-H 'Authorization: Bearer TOKEN'"] : [];
  $("curl").textContent = ["curl --data-binary @picture.jpg", ...header, address].join(" \\\n  ");
  $("curl-token").hidden = !needsToken;
}

// Reads the model's name, and so finds out whether the token is needed, and right.
async function describe() {
  const response = await request("openapi.json", { seconds: PROBE_TIMEOUT_SECONDS }).catch(() => null);
  const api = response?.ok && await jsonOf(response);
  described = Boolean(api) || response?.status === 401;
  if (!api) return;
  document.title = $("model").textContent = api.info.title;
  showCurl(api.paths["/predict"].post.security.length > 0);
  $("sign-in").hidden = true;
  $("main").hidden = $("documents").hidden = false;
}

$("sign-in").onsubmit = event => {
  event.preventDefault();
  token = $("token").value.trim();
  describe();
  probe();
};

for (const link of $("documents").children) {
  const path = link.getAttribute("href");
  link.href = ROOT + path;
  // A link cannot carry the token, so the page fetches the document and saves it.
  link.onclick = async event => {
    if (!token) return;
    event.preventDefault();
    const response = await request(path).catch(() => null);
    if (response?.ok) downloadLink("", response.blob, link.dataset.file).click();
    else probe();
  };
}

$("copy").onclick = () => {
  // `navigator.clipboard` is missing over plain HTTP, except on localhost.
  getSelection().selectAllChildren($("curl"));
  $("copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
  setTimeout(() => { $("copy").textContent = "Copy"; }, 2000);
};

$("clear").onclick = () => {
  cleared.abort();
  cleared = new AbortController();
  for (const link of $("cards").querySelectorAll("a")) URL.revokeObjectURL(link.href);
  $("cards").replaceChildren();
  $("results").hidden = true;
  reference = null;
};

$("file").onchange = event => {
  take(event.target.files);
  event.target.value = "";
};
document.onpaste = event => take(event.clipboardData.files);
document.ondragover = document.ondragleave = document.ondrop = event => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") take(event.dataTransfer.files);
};

showCurl(false);
describe();
probe();
setInterval(() => {
  if (document.hidden && !running) return;
  probe();
  if (!described) describe();
}, PROBE_EVERY_SECONDS * 1000);
