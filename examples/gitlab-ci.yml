# A .gitlab-ci.yml for a repository that has tscompile.toml, its lock file, and tscompile as a submodule.
build:
  stage: build
  image: python:3.14
  variables:
    GIT_SUBMODULE_STRATEGY: normal
    TSCOMPILE_CACHE: $CI_PROJECT_DIR/.cache/tscompile
  cache:
    key:
      files: [tscompile.toml]
    paths: [dist, .cache/tscompile]
  before_script:
    - pip install --quiet ./tscompile
  script:
    - tscompile build --recipe tscompile.toml --locked
  artifacts:
    when: always
    paths: [dist]
    exclude: [dist/.tscompile/*]

publish:
  stage: deploy
  image: debian:stable-slim
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  before_script:
    - apt-get update -qq && apt-get install -qq ca-certificates skopeo
  script:
    - echo "$CI_REGISTRY_PASSWORD" | skopeo login --username "$CI_REGISTRY_USER" --password-stdin "$CI_REGISTRY"
    - |
      for image in dist/*.oci.tar; do
        skopeo copy "oci-archive:$image" "docker://$CI_REGISTRY_IMAGE:$(basename "$image" .oci.tar | tr + _)"
      done
