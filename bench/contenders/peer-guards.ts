// The guard as teams write it by hand. Each gives back whether the work ran.

import { Redis } from "ioredis";
import * as v from "valibot";
import { Order } from "../order.ts";
import { job } from "./meter.ts";

export interface PeerGuard {
  run(id: string, work: () => unknown): Promise<void>;
  close(): Promise<unknown>;
}

const LEASE_MS = 30_000;
const DONE_TTL_MS = 86_400_000;

const RELEASE = `if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end`;
const CLAIM = `
  if redis.call('EXISTS', KEYS[2]) == 1 then return 0 end
  if redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) then return 1 end
  return 2`;
const COMPLETE = `redis.call('SET', KEYS[2], '1', 'PX', ARGV[2]) ${RELEASE}`;

type Script = (...args: (string | number)[]) => Promise<number>;
type Scripted = Redis & Record<"claim" | "complete" | "release", Script>;

async function connect(enableAutoPipelining: boolean): Promise<Scripted> {
  const scripts = {
    claim: { lua: CLAIM, numberOfKeys: 2 },
    complete: { lua: COMPLETE, numberOfKeys: 2 },
    release: { lua: RELEASE, numberOfKeys: 1 },
  };
  const redis = new Redis(job.redis, { enableAutoPipelining, scripts, lazyConnect: true });
  await redis.connect();
  return redis as Scripted;
}

const processingKey = (id: string): string => `idempotency:processing:{${job.queue}:${id}}`;
const doneKey = (id: string): string => `idempotency:done:{${job.queue}:${id}}`;

/** The seven steps, each a command of its own. */
export async function stockGuard(): Promise<PeerGuard> {
  const redis = await connect(false);
  return {
    async run(id, work) {
      const [processing, done, token] = [processingKey(id), doneKey(id), crypto.randomUUID()];
      if (await redis.exists(done)) return;
      if (!(await redis.set(processing, token, "PX", LEASE_MS, "NX"))) throw new Error("busy");
      try {
        if (await redis.exists(done)) return;
        await work();
        await redis.set(done, "1", "PX", DONE_TTL_MS);
      } finally {
        await redis.release(processing, token);
      }
    },
    close: () => redis.quit(),
  };
}

/** One script to claim and one to complete, with auto-pipelining. */
export async function tunedGuard(): Promise<PeerGuard> {
  const redis = await connect(true);
  return {
    async run(id, work) {
      const [processing, done, token] = [processingKey(id), doneKey(id), crypto.randomUUID()];
      const answer = await redis.claim(processing, done, token, LEASE_MS);
      if (answer === 0) return;
      if (answer === 2) throw new Error("busy");
      try {
        await work();
      } catch (error) {
        await redis.release(processing, token);
        throw error;
      }
      await redis.complete(processing, done, token, DONE_TTL_MS);
    },
    close: () => redis.quit(),
  };
}

export function readEnvelope(json: unknown): { id: string; createdAt: Date; payload: Order } {
  const envelope = json as { event_id: string; created_at: string; payload: unknown };
  const payload = v.parse(Order, envelope.payload);
  return { id: envelope.event_id, createdAt: new Date(envelope.created_at), payload };
}
