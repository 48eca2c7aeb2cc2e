FROM node:26-slim AS dependencies
WORKDIR /app
COPY package.json package-lock.json ./
RUN npm ci --omit=dev --ignore-scripts

FROM node:26-slim
ENV NODE_ENV=production
WORKDIR /app
COPY --from=dependencies /app/node_modules node_modules
COPY package.json ./
COPY src src
COPY scripts/publish.ts scripts/setup-topology.ts scripts/
USER node
# Node strips the types itself. With no shell or npm in between, SIGTERM reaches the worker.
CMD ["node", "src/main.ts"]
