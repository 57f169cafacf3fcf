// CartPole in JavaScript, for cartpole_server.py or `safe-external-env serve`. It needs no package.
//   node examples/cartpole_client.mjs [ws://127.0.0.1:9900]      (before Node 22, add --experimental-websocket)
// If the server has a token, start it with --no-tls. On a network that others can read, put a wss:// proxy in front.
const address = process.argv[2] ?? "ws://127.0.0.1:9900";
const token = process.env.SAFE_EXTERNAL_ENV_TOKEN;
const LINK_TIMEOUT = 2;

// Replace these three with your game or device.
const reset = () => [0, 0, 0, 0].map(() => Math.random() * 0.1 - 0.05);
const makeSafe = (why) => console.log(`stopped: ${why}`);
function move([x, speed, angle, spin], action) {
  const push = ((action ? 10 : -10) + 0.05 * spin ** 2 * Math.sin(angle)) / 1.1;
  const turn = (9.8 * Math.sin(angle) - Math.cos(angle) * push) / (2 / 3 - (0.05 * Math.cos(angle) ** 2) / 1.1);
  const gain = push - (0.05 * turn * Math.cos(angle)) / 1.1;
  return [x + 0.02 * speed, speed + 0.02 * gain, angle + 0.02 * spin, spin + 0.02 * turn];
}

async function session() {
  const socket = new WebSocket(address);
  let waiter, failure, silence, beat;
  const fail = (why) => waiter.reject((failure ??= new Error(why)));
  const next = () => new Promise((resolve, reject) => (failure ? reject(failure) : (waiter = { resolve, reject })));
  const ask = (message) => (socket.send(JSON.stringify(message)), next());
  const heard = () => (clearTimeout(silence), (silence = setTimeout(fail, LINK_TIMEOUT * 1000, "no word came")));
  socket.onopen = () => waiter.resolve();
  socket.onclose = socket.onerror = () => fail("the connection closed");
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    heard();
    if (["welcome", "ok", "action"].includes(message.type)) waiter.resolve(message);
    if (["error", "closed", "refused"].includes(message.type)) fail(message.message);
    if (message.type === "refused" && !message.temporary) process.exitCode = message.dismissed ? 0 : 1;
  };
  try {
    heard();
    await next();
    await ask({ type: "hello", version: 1, token, link_timeout: LINK_TIMEOUT });
    beat = setInterval(() => socket.send('{"type": "beat"}'), LINK_TIMEOUT * 250);
    for (let number = 0; ; number++) {
      const episode = `episode-${number}`;
      await ask({ type: "start", episode });
      let observation = reset(), steps = 0, reward, fell = false;
      for (; !fell && steps < 500; steps++, reward = 1) {
        const { action } = await ask({ type: "get_action", episode, observation, reward });
        observation = move(observation, action);
        fell = Math.abs(observation[0]) > 2.4 || Math.abs(observation[2]) > 0.21;
      }
      await ask({ type: "end", episode, observation, reward, truncated: !fell });
      console.log(`balanced for ${steps} steps`);
    }
  } catch (error) {
    makeSafe(error.message);
    clearInterval(beat), clearTimeout(silence), socket.close();
  }
}

while (process.exitCode === undefined) await session().then(() => new Promise((again) => setTimeout(again, 500)));
