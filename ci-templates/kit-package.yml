# Adds the job kit:package, which builds the project's own image and pushes it to the project's registry.
# It runs only on the default branch and on tags. Its artifact kit-image.digest holds the image's digest, for kit:deploy.
spec:
  inputs:
    stage:
      default: build
    context:
      description: The folder to build.
      default: .
    dockerfile:
      description: The Dockerfile's name in that folder.
      default: Dockerfile
    repository:
      description: Where to push. The image is tagged with the commit's id.
      default: $CI_REGISTRY_IMAGE
    image:
      description: BuildKit, which needs no Docker daemon.
      default: moby/buildkit:rootless
---
kit:package:
  stage: $[[ inputs.stage ]]
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
    - if: $CI_COMMIT_TAG
  image:
    name: $[[ inputs.image ]]
    entrypoint: [""]
  inherit:
    default: [tags]
  variables:
    BUILDKITD_FLAGS: --oci-worker-no-process-sandbox
    PACKAGE_CONTEXT: "$[[ inputs.context ]]"
    PACKAGE_DOCKERFILE: "$[[ inputs.dockerfile ]]"
    PACKAGE_REPOSITORY: "$[[ inputs.repository ]]"
  script:
    - |
      DOCKER_CONFIG=$(mktemp -d)
      export DOCKER_CONFIG
      login=$(printf '%s:%s' "$CI_REGISTRY_USER" "$CI_REGISTRY_PASSWORD" | base64 | tr -d '\n')
      printf '{"auths": {"%s": {"auth": "%s"}}}' "$CI_REGISTRY" "$login" > "$DOCKER_CONFIG/config.json"
      buildctl-daemonless.sh build --frontend dockerfile.v0 \
        --local "context=$PACKAGE_CONTEXT" --local "dockerfile=$PACKAGE_CONTEXT" --opt "filename=$PACKAGE_DOCKERFILE" \
        --output "type=image,name=$PACKAGE_REPOSITORY:$CI_COMMIT_SHA,push=true" \
        --metadata-file "$DOCKER_CONFIG/metadata.json"
      # The digest comes from the build and not from the registry, where any job of the project can overwrite the tag.
      grep -oE '"containerimage\.digest": *"sha256:[0-9a-f]{64}"' "$DOCKER_CONFIG/metadata.json" | cut -d'"' -f4 > kit-image.digest
      [ -s kit-image.digest ] || { echo "BuildKit's metadata has no containerimage.digest."; exit 1; }
  artifacts:
    paths: [kit-image.digest]
    # A manual deployment or a rollback can run at any later time.
    expire_in: never
