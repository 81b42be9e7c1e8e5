// Stock TensorFlow.js as a reader: for each path on stdin, load the model and write what it predicts.
const tf = require("@tensorflow/tfjs");
const fs = require("fs");
const { dirname, join } = require("path");
const readline = require("readline");

function load(path) {
  const shards = async (groups) => {
    const files = groups.flatMap((group) => group.paths).map((name) => join(dirname(path), name));
    const bytes = Buffer.concat(files.map((file) => fs.readFileSync(file)));
    return [groups.flatMap((group) => group.weights), new Uint8Array(bytes).buffer];
  };
  return tf.loadLayersModel({
    load: () => tf.io.getModelArtifactsForJSON(JSON.parse(fs.readFileSync(path)), shards),
  });
}

(async () => {
  for await (const path of readline.createInterface({ input: process.stdin })) {
    try {
      const model = await load(path);
      const inputs = JSON.parse(fs.readFileSync(`${path}.x.json`)).map((x) => tf.tensor(x));
      const outputs = [model.predict(inputs)].flat().map((y) => y.arraySync());
      fs.writeFileSync(`${path}.y.json`, JSON.stringify(outputs));
      console.log("result: ok");
    } catch (error) {
      console.log("result:", String(error).replace(/\s+/g, " ").slice(0, 500));
    }
    tf.disposeVariables();
  }
})();
