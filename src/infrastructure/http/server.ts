import { once } from "node:events";
import { createServer, type IncomingMessage, type Server, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { OncehopError } from "../../application/errors.ts";

/** Where to listen. An IPv6 host is in brackets. */
export interface Address {
  readonly host: string;
  /** Undefined takes the first free port from 9464 up, and 0 takes any. */
  readonly port: number | undefined;
}

interface HttpServer {
  readonly url: string;
  /** Drops open connections too, so that a scraper's keep-alive holds nothing up. */
  close(): Promise<void>;
}

type Fetch = (request: Request) => Promise<Response>;

const FIRST_PORT = 9464;
const LAST_PORT = FIRST_PORT + 255;

/** Serves a standard handler through node:http. It passes on a request's method and URL alone. */
export async function serve(fetch: Fetch, { host, port }: Address): Promise<HttpServer> {
  for (let candidate = port ?? FIRST_PORT; ; candidate++) {
    const server = createServer((request, response) => {
      answer(fetch, request, response).catch(() => response.writeHead(500).end());
    });
    try {
      await once(server.listen(candidate, host.replace(/^\[|\]$/g, "")), "listening");
    } catch (cause) {
      const taken = (cause as NodeJS.ErrnoException).code === "EADDRINUSE";
      if (taken && port === undefined && candidate < LAST_PORT) continue;
      const fix = taken
        ? "the port is taken; set HTTP_PORT to a free one, or to 0 for any"
        : "set HTTP_HOST to an address of this machine, and HTTP_PORT to a port that it may use";
      const message = `cannot serve on ${host}:${candidate}: ${fix}`;
      throw new OncehopError("INVALID_OPTIONS", message, { cause });
    }
    const url = `http://${host}:${(server.address() as AddressInfo).port}`;
    return { url, close: () => close(server) };
  }
}

async function answer(fetch: Fetch, incoming: IncomingMessage, out: ServerResponse): Promise<void> {
  let request: Request;
  try {
    request = new Request(new URL(incoming.url!, "http://localhost"), { method: incoming.method });
  } catch {
    return void out.writeHead(400).end();
  }
  const response = await fetch(request);
  const body = new Uint8Array(await response.arrayBuffer());
  out.writeHead(response.status, Object.fromEntries(response.headers)).end(body);
}

async function close(server: Server): Promise<void> {
  const closed = once(server.close(), "close");
  server.closeAllConnections();
  await closed;
}
