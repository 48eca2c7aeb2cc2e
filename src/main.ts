import { allConsumers } from "./consumers/all.ts";
import { createLogger, logObserver, startWorker } from "./index.ts";
import { aborted, runUntilSignalled } from "./infrastructure/process.ts";
import { rabbitmq } from "./infrastructure/rabbitmq/index.ts";
import { redisStore } from "./infrastructure/redis/index.ts";
import { loadSettings } from "./infrastructure/settings/settings.ts";

await runUntilSignalled(async (signal) => {
  const settings = loadSettings();
  const logger = createLogger({ level: settings.logLevel });
  const broker = rabbitmq(settings.rabbitmq.urls, settings.rabbitmq.options);
  const store = redisStore(settings.redis.url, settings.redis.options);
  try {
    const worker = await startWorker({
      broker,
      store,
      consumers: allConsumers(settings, logger),
      observers: [logObserver(logger)],
      shutdownTimeoutMs: settings.shutdownTimeoutMs,
      signal,
    });
    await aborted(signal);
    await worker.stop();
  } finally {
    await Promise.all([broker.close(), store.close()]);
  }
});
