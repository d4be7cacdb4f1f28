// Requests to the server, the token, and the server's state in the header.

// The page is the server's root, whichever prefix a proxy puts before it, with or without a final slash.
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");
const PROBE_EVERY_SECONDS = 5;
const PROBE_TIMEOUT_SECONDS = 15;
// A slow model may take long while the server still answers its probes.
const ANSWER_TIMEOUT_SECONDS = 300;

const UNREACHABLE = "The server cannot be reached: it has stopped, or the network is down. " +
  "Start the server or reconnect, then try again.";
const timedOut = seconds => new Error(`Timed out: the server gave no answer in ${seconds} seconds. ` +
  "It may be paused or overloaded. Check its log, then try again.");

let token = null;
// False until the model's name is known, and after an outage, since another model may take the address.
let described = false;
// Aborted when the server falls silent, which ends every request that waits for it.
let silence = new AbortController();

// Resolves once the whole body has arrived. Rejects with a message for the user.
async function request(path, { body, signals = [], seconds = ANSWER_TIMEOUT_SECONDS } = {}) {
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(timedOut(seconds)), seconds * 1000);
  const signal = AbortSignal.any([timeout.signal, ...signals]);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  try {
    const response = await fetch(ROOT + path, { method: body ? "POST" : "GET", body, headers, signal, cache: "no-store" });
    const blob = await response.blob();
    if (response.status === 401) askForToken();
    return { ok: response.ok, status: response.status, blob };
  } catch {
    throw signal.aborted ? signal.reason : new Error(UNREACHABLE);
  } finally {
    clearTimeout(timer);
  }
}

// Undefined where the body is not JSON, such as a proxy's error page.
const jsonOf = response => response.blob.text().then(JSON.parse).catch(() => undefined);

async function reasonOf(response) {
  const { error } = await jsonOf(response) ?? {};
  if (response.status === 401) return "The server needed its token. Try again.";
  if (typeof error === "string") return error;
  const remedy = response.status === 413 ? "Choose a smaller picture, or raise the proxy's limit."
    : "Check that the server is running, then try again.";
  return `A proxy in front of the server answered with status ${response.status}. ${remedy}`;
}

function askForToken() {
  $("refused").hidden = token === null;
  $("main").hidden = $("documents").hidden = true;
  $("sign-in").hidden = false;
  $("token").select();
  $("token").focus();
}

function showHealth(text, state) {
  if ($("health").textContent !== text) Object.assign($("health"), { textContent: text, className: state });
}

let probing = null;

function probe() {
  return probing ??= readHealth().finally(() => { probing = null; });
}

async function readHealth() {
  try {
    const { ready, status, device } = await jsonOf(await request("health/ready", { seconds: PROBE_TIMEOUT_SECONDS })) ?? {};
    if (ready) showHealth(`Ready on ${device}`, "good");
    else if (typeof status === "string") showHealth(`Not ready: ${status}`, status === "starting" ? "" : "bad");
    else showHealth("Not reachable", "bad");
  } catch (error) {
    described = false;
    if (error.message === UNREACHABLE) return showHealth("Not reachable", "bad");
    showHealth("Not answering", "bad");
    silence.abort(error);
    silence = new AbortController();
  }
}
