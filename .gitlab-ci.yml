# Tests every change. The default branch and tags also publish the images, and a tag such as v1.2.3 the chart,
# all to the project's container registry. Any job can overwrite a tag there, so the chart refers to the images by digest.
workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
    - if: $CI_COMMIT_TAG =~ /^v\d+\.\d+\.\d+$/

stages: [test, images, chart]

variables:
  HELM_VERSION: 4.2.0

default:
  interruptible: true

# The tests start real sandboxes, so the runner must allow user namespaces and mounting /proc, as a privileged one does.
test:
  stage: test
  image: docker.io/library/python:3.15-trixie
  variables:
    UV_CACHE_DIR: .tools/uv-cache
  cache:
    key: {files: [uv.lock]}
    paths: [.tools/uv-cache]
  script:
    - platform=linux-$(dpkg --print-architecture)
    - curl -fsSL "https://get.helm.sh/helm-v$HELM_VERSION-$platform.tar.gz" | tar -xz -C /usr/local/bin --strip-components=1 "$platform/helm"
    - bash .ci/run

images:
  stage: images
  image: quay.io/buildah/stable
  variables:
    STORAGE_DRIVER: vfs
    BUILDAH_ISOLATION: chroot
  parallel:
    matrix:
      - {IMAGE: kit, DOCKERFILE: deploy/Dockerfile}
      - {IMAGE: sandbox, DOCKERFILE: deploy/sandbox.Dockerfile}
  script:
    - version=${CI_COMMIT_TAG#v}
    - name=$CI_REGISTRY_IMAGE/$IMAGE:${version:-$CI_COMMIT_SHORT_SHA}
    - buildah build --file "$DOCKERFILE" --tag "$name" --label "org.opencontainers.image.revision=$CI_COMMIT_SHA" .
    - mkdir -p deploy/chart/digests
    - |
      if [ "$CI_PIPELINE_SOURCE" != merge_request_event ]; then
        echo "$CI_REGISTRY_PASSWORD" | buildah login --username "$CI_REGISTRY_USER" --password-stdin "$CI_REGISTRY"
        buildah push --digestfile "deploy/chart/digests/$IMAGE" "$name"
        echo "Pushed $name@$(cat "deploy/chart/digests/$IMAGE")"
      fi
  artifacts:
    paths: [deploy/chart/digests]

chart:
  stage: chart
  image: {name: "docker.io/alpine/helm:$HELM_VERSION", entrypoint: [""]}
  rules:
    - if: $CI_COMMIT_TAG
  dependencies: [images]
  script:
    - version=${CI_COMMIT_TAG#v}
    - for image in kit sandbox; do grep -xE 'sha256:[0-9a-f]{64}' "deploy/chart/digests/$image" || exit 1; done
    # A published chart knows where its images are.
    - 'sed -i "s|^  registry: \"\"|  registry: $CI_REGISTRY_IMAGE|" deploy/chart/values.yaml'
    - helm package deploy/chart --version "$version" --app-version "$version"
    - echo "$CI_REGISTRY_PASSWORD" | helm registry login --username "$CI_REGISTRY_USER" --password-stdin "$CI_REGISTRY"
    # This prints the digest of the chart, which is what operators should install.
    - helm push "kit-agency-$version.tgz" "oci://$CI_REGISTRY_IMAGE/charts"
