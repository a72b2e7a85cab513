// The pinned Perfetto UI on loopback, and a headless Chromium that can reach nothing else.
'use strict';
const fs = require('node:fs');
const http = require('node:http');
const path = require('node:path');
const {pinned} = require('./pinned.cjs');

const TYPES = {'.html': 'text/html', '.js': 'text/javascript', '.css': 'text/css', '.wasm': 'application/wasm'};

function findChromium() {
  if (process.env.CHROMIUM) return process.env.CHROMIUM;
  for (const dir of process.env.PATH.split(path.delimiter)) {
    for (const name of ['chromium', 'chromium-browser', 'google-chrome']) {
      if (fs.existsSync(path.join(dir, name))) return path.join(dir, name);
    }
  }
  throw new Error('Chromium not found: install it or set CHROMIUM');
}

// `trace`, if given, is served at /trace.
async function serveUi(trace) {
  const uiDir = pinned('ui');
  const server = http.createServer((request, response) => {
    const {pathname} = new URL(request.url, 'http://localhost');
    const file = trace && pathname === '/trace' ? trace : path.join(uiDir, pathname === '/' ? 'index.html' : pathname);
    const stat = fs.statSync(file, {throwIfNoEntry: false});
    if (!stat?.isFile()) return response.writeHead(404).end();
    response.writeHead(200, {
      'Content-Type': TYPES[path.extname(file)] ?? 'application/octet-stream',
      'Content-Length': stat.size,
    });
    fs.createReadStream(file).pipe(response);
  });
  await new Promise((resolve) => server.listen(0, '127.0.0.1', resolve));
  return server;
}

function launch() {
  return require(pinned('playwright')).chromium.launch({
    executablePath: findChromium(),
    args: ['--disable-gpu', '--disable-quic', '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1'],
  });
}

async function newPage(browser, origins, viewport) {
  const page = await browser.newPage({viewport, serviceWorkers: 'block'});
  await page.route((url) => !origins.includes(url.origin), (route) => route.abort());
  await page.addInitScript(() => {
    localStorage.setItem('cookieAck', 'true');
    localStorage.setItem('dismissedPanningHint', 'true');
  });
  return page;
}

module.exports = {serveUi, launch, newPage};
