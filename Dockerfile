FROM node:26-slim AS dependencies
WORKDIR /app
COPY package.json package-lock.json ./
RUN npm ci --omit=dev --ignore-scripts

FROM node:26-slim
# A probe or a scraper outside the container cannot reach its 127.0.0.1.
ENV NODE_ENV=production HTTP_HOST=0.0.0.0 HTTP_PORT=9464 PATH=/app/bin:$PATH
WORKDIR /app
COPY --from=dependencies /app/node_modules node_modules
COPY package.json ./
COPY src src
COPY scripts/publish.ts scripts/setup-topology.ts scripts/
RUN mkdir bin && ln -s ../src/cli/main.ts bin/oncehop && chmod +x bin/oncehop
USER node
EXPOSE 9464
# Liveness, not readiness: Swarm and ECS replace an unhealthy container, which cures no outage.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15s CMD ["node", "-e", "fetch(`http://127.0.0.1:${process.env.HTTP_PORT || 9464}/healthz`).then(({ ok }) => process.exit(ok ? 0 : 1))"]
# Node strips the types itself. With no shell or npm in between, SIGTERM reaches the worker.
CMD ["node", "src/main.ts"]
