# From the root of the repository: docker build --file deploy/Dockerfile --tag mqcluster:0.2.0 .
FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/mqcluster \
    && /opt/mqcluster/bin/pip install --no-cache-dir --constraint /source/.ci/constraints.txt /source

FROM python:3.13-slim
COPY --from=build /opt/mqcluster /opt/mqcluster
RUN useradd --uid 10001 --create-home --home-dir /var/lib/mqcluster mqcluster
ENV PATH=/opt/mqcluster/bin:$PATH
USER 10001
WORKDIR /var/lib/mqcluster
VOLUME /var/lib/mqcluster
EXPOSE 9400 9480
ENTRYPOINT ["mqcluster"]
CMD ["--help"]
