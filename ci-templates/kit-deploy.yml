# Adds the job kit:deploy, which installs the project's own Helm chart with the image that kit:package built.
# It deploys by digest, because every CI job of the project, on any branch, can overwrite a tag in its registry.
# It needs KUBECONFIG as a protected variable of type File, which pipelines on agents' branches do not get.
spec:
  inputs:
    stage:
      default: deploy
    chart:
      description: The chart's folder. It must take image.repository and image.tag, which is set to COMMIT@DIGEST.
      default: chart
    release:
      default: $CI_PROJECT_NAME
    namespace:
      default: $CI_PROJECT_NAME
    environment:
      default: production
    repository:
      default: $CI_REGISTRY_IMAGE
    package_job:
      description: The job that builds the image. Its artifact kit-image.digest must hold the digest, as sha256:HEX.
      default: kit:package
    when:
      description: With on_success, every merge is deployed.
      default: manual
      options: [manual, on_success]
    image:
      default: alpine/helm:4.2.0
---
kit:deploy:
  stage: $[[ inputs.stage ]]
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  when: $[[ inputs.when ]]
  image:
    name: $[[ inputs.image ]]
    entrypoint: [""]
  inherit:
    default: [tags]
  # Unlike needs, this keeps the order of stages, so a deployment still waits for the tests.
  dependencies:
    - $[[ inputs.package_job ]]
  environment: $[[ inputs.environment ]]
  resource_group: $[[ inputs.environment ]]
  variables:
    DEPLOY_CHART: "$[[ inputs.chart ]]"
    DEPLOY_RELEASE: "$[[ inputs.release ]]"
    DEPLOY_NAMESPACE: "$[[ inputs.namespace ]]"
    DEPLOY_REPOSITORY: "$[[ inputs.repository ]]"
  script:
    - |
      digest=$(grep -m 1 -xE 'sha256:[0-9a-f]{64}' kit-image.digest) || {
        echo "The artifact kit-image.digest is missing or holds no sha256 digest. Run the job that builds the image again."
        exit 1
      }
      # Helm 4 renames --atomic to --rollback-on-failure, but only --atomic works if the input image has Helm 3.
      helm upgrade "$DEPLOY_RELEASE" "$DEPLOY_CHART" --install --atomic --dependency-update \
        --namespace "$DEPLOY_NAMESPACE" --create-namespace \
        --set-string "image.repository=$DEPLOY_REPOSITORY" --set-string "image.tag=$CI_COMMIT_SHA@$digest"
